package waiting

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"time"
)

// TickInterval is the time between calls of [Watch.Tick], and between an observer's notes.
const TickInterval = time.Second

const (
	maxNote     = 4 << 20
	maxDump     = 64 << 10
	silentAfter = 3 // ticks without a note
)

// A Watch follows the ranks of one attempt. It is safe for concurrent use.
type Watch struct {
	mu     sync.Mutex
	ranks  []rank
	all    []int
	groups map[string][]int
	ledger ledger

	unwatched map[string]bool // the reasons
}

type rank struct {
	node    string
	last    note
	heard   bool
	silence int // ticks since the last note
	arrived map[string]int64

	partial, dump []byte

	ending string // how it ended, if it has
	echo   bool   // it failed only for want of another
}

// NewWatch takes the name of each rank's node.
func NewWatch(nodes []string) *Watch {
	w := &Watch{groups: map[string][]int{}, unwatched: map[string]bool{}, ledger: newLedger(len(nodes))}
	for i, node := range nodes {
		w.ranks, w.all = append(w.ranks, rank{node: node, arrived: map[string]int64{}}), append(w.all, i)
	}
	return w
}

// Hear takes what a rank has written to one of its pipes. It passes over what it cannot read.
func (w *Watch) Hear(rank int, pipe string, data []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := &w.ranks[rank]
	if pipe == Dumps {
		r.dump = append(r.dump, data...)
		r.dump = r.dump[max(0, len(r.dump)-maxDump):]
		return
	}
	for line := range bytes.Lines(data) {
		if len(r.partial) < maxNote {
			r.partial = append(r.partial, line...)
		}
		if line[len(line)-1] == '\n' {
			var n note
			if json.Unmarshal(r.partial, &n) == nil {
				w.take(rank, n, time.Now().UnixMicro())
			}
			r.partial = nil
		}
	}
}

func (w *Watch) take(rank int, n note, now int64) {
	r := &w.ranks[rank]
	if n.Renumbered {
		w.unwatched["the script's world does not have the launcher's RANK and WORLD_SIZE"] = true
	}
	for _, backend := range n.Unrecorded {
		w.unwatched["PyTorch's flight recorder is off or does not cover the backend "+backend+" (it needs a recent torch, and a TORCH_FR_BUFFER_SIZE that is not 0)"] = true
	}
	n.Pending = slices.DeleteFunc(n.Pending, func(c call) bool { return !w.inWorld(c.Members) })
	for name, members := range n.Groups {
		if len(members) == 0 {
			members = w.all
		}
		if w.inWorld(members) {
			w.groups[name] = members
		}
	}
	maps.Copy(r.arrived, n.Arrived)
	offset := w.ledger.clockOffset(r.node, now-n.Sent)
	for _, pause := range n.Pauses {
		w.ledger.pause(rank, span{pause[0] + offset, pause[1] + offset}, now)
	}
	for _, group := range slices.Sorted(maps.Keys(n.Done)) {
		for _, d := range n.Done[group] {
			w.ledger.add(group, len(w.groups[group]), d[0], arrival{rank, d[1] + offset, d[2], d[3]})
		}
	}
	n.Groups, n.Arrived, n.Done = nil, nil, nil
	r.last, r.heard, r.silence = n, true, 0
	if now >= w.ledger.holdUntil {
		w.settleHeld()
	}
}

func (w *Watch) inWorld(ranks []int) bool {
	return !slices.ContainsFunc(ranks, func(i int) bool { return i < 0 || i >= len(w.ranks) })
}

// Unwatched returns the reasons for which some process groups cannot be watched.
func (w *Watch) Unwatched() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Sorted(maps.Keys(w.unwatched))
}

// WaitsWithException reports whether a rank waits while it handles an exception that nobody has seen.
func (w *Watch) WaitsWithException() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.where(func(r *rank) bool { return r.last.Handling != nil && r.waits() })) > 0
}

// End records how a rank ended, as in "exited with status 0", and whether that was an echo.
func (w *Watch) End(rank int, ending string, echo bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ranks[rank].ending, w.ranks[rank].echo = ending, echo
}

// Where returns the innermost line of the user's code that is known of a rank, or "".
func (w *Watch) Where(rank int) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.ranks[rank].where()
}

// Tick must be called every second. It returns the rank that has now waited longest, and for how
// long. Counting ticks and notes, and not the clock, leaves out the time that a job is suspended.
func (w *Watch) Tick() (rank int, waited time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	longest := 0
	for i := range w.ranks {
		r := &w.ranks[i]
		if r.silence++; r.ending != "" {
			continue
		}
		if c, waits := r.waitsIn(); waits && c.Seconds > longest {
			rank, longest = i, c.Seconds
		}
	}
	return rank, time.Duration(longest) * time.Second
}

func (r *rank) silent() bool {
	return r.ending == "" && r.heard && !r.last.Final && r.silence > silentAfter
}

// waitsIn returns the oldest call that holds the rank up, and prefers a collective.
func (r *rank) waitsIn() (oldest call, waits bool) {
	if r.silent() || r.last.Final {
		return oldest, false
	}
	for _, c := range r.last.Pending {
		if c.Seconds > 0 && (!waits || oldest.P2P && !c.P2P || oldest.P2P == c.P2P && c.Seconds > oldest.Seconds) {
			oldest, waits = c, true
		}
	}
	return oldest, waits
}

func (r *rank) waits() bool {
	_, waits := r.waitsIn()
	return waits && r.ending == ""
}

func (r *rank) stack() stack {
	switch {
	case r.silent(), r.ending != "" && !r.last.Final:
		return parseDump(string(r.dump))
	default:
		return r.last.Stack
	}
}

func (r *rank) where() string { return r.stack().where(r.last.Directory) }
