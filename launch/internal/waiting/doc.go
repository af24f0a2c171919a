// Package waiting finds out which ranks the other ranks of a job are waiting for.
//
//	in each rank                          in the launcher
//	flight recorder ─▶ observer ─ reports ─▶ Watcher ─┬─▶ Diagnosis of a hang
//	                                                  └─▶ Totals of the waiting
//
// # Words
//
//   - The flight recorder is PyTorch's record of a rank's recent collectives, sends and receives.
//   - The observer is a thread in a rank's Python, whose code is in the directory python. Once a second it
//     sends the launcher a report of what the rank has called and where the rank is.
//   - A rank has arrived at a collective once it has called that collective. Each process group numbers
//     its collectives in order, with a sequence number.
//   - A rank waits if it stands still in a call that has not finished. A rank that does other work while
//     its call is under way does not wait.
//   - A rank is unresponsive if its reports have stopped. Either the process is suspended, or native
//     code holds Python's interpreter lock.
//   - A culprit is a rank that others wait for, and that does not itself wait for any rank. If all ranks
//     wait, the culprits are those whose call differs from the others'.
//   - A secondary failure is a rank's failure that only says that another rank has gone or has never come.
package waiting

import _ "embed"

var (
	//go:embed python/sitecustomize.py
	sitecustomizeSource string
	//go:embed python/observer.py
	observerSource string
	//go:embed python/recorders.py
	recordersSource string
	//go:embed python/threads.py
	threadsSource string
	//go:embed python/suspensions.py
	suspensionsSource string
)

// ObserverFiles holds the observer's source code by file name. The files must be put in a directory that
// comes first in a rank's PYTHONPATH, together with the two named pipes.
var ObserverFiles = map[string]string{
	"sitecustomize.py": sitecustomizeSource,
	"observer.py":      observerSource,
	"recorders.py":     recordersSource,
	"threads.py":       threadsSource,
	"suspensions.py":   suspensionsSource,
}

// The names of the pipes to which a rank writes.
const (
	// ReportPipe carries the observer's reports.
	ReportPipe = "reports"
	// StackPipe carries the stack that Python's faulthandler writes when the rank gets SIGURG or crashes.
	StackPipe = "stacks"
)
