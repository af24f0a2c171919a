// Package waiting finds out who the ranks of a job are waiting for.
//
//	rank: flight recorder ─ observer ─▶ notes ─▶ Watch ─┬─▶ Diagnosis of a hang
//	                                                    └─▶ Tally of the waiting
//
// # Words
//
//   - The observer is a thread in a rank's Python. It sends a note every second.
//   - A rank has arrived at a collective once it has called it. A group numbers its collectives.
//   - A rank waits if it stands still at a call that has not finished. One that works meanwhile does not.
//   - A rank is silent if its notes have stopped: it is suspended, or native code holds the
//     interpreter lock.
//   - A source is a rank that others wait for, and that itself waits for nobody.
package waiting

import _ "embed"

var (
	//go:embed python/sitecustomize.py
	sitecustomize string
	//go:embed python/observer.py
	observer string
	//go:embed python/recorders.py
	recorders string
	//go:embed python/threads.py
	threads string
	//go:embed python/pauses.py
	pauses string
)

// Files go in a directory at the head of a rank's PYTHONPATH, beside two named pipes.
var Files = map[string]string{
	"sitecustomize.py": sitecustomize, "observer.py": observer, "recorders.py": recorders, "threads.py": threads, "pauses.py": pauses,
}

// The pipes. A rank writes its stack to the second when it gets SIGURG, or crashes.
const (
	Notes = "notes"
	Dumps = "dumps"
)
