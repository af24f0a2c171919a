package waiting

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"time"
)

// TickInterval is the time between two calls of [Watcher.Tick], and between two reports of an observer.
const TickInterval = time.Second

// A rank's program can write anything to its pipes, so the memory for each pipe is bounded. Both limits
// are far above what an observer writes.
const (
	maxReportBytes    = 4 << 20
	maxStackDumpBytes = 64 << 10
)

// A Watcher follows the ranks of one attempt. It is safe for concurrent use.
type Watcher struct {
	mu       sync.Mutex
	ranks    []rank
	allRanks []int            // the numbers 0 to len(ranks)-1
	groups   map[string][]int // the members of each process group, by its name
	counter  waitCounter

	unwatchedReasons map[string]bool
}

// NewWatcher returns a watcher for as many ranks as there are names. Each name is that of the rank's node.
func NewWatcher(nodeNames []string) *Watcher {
	w := &Watcher{groups: map[string][]int{}, unwatchedReasons: map[string]bool{}, counter: newWaitCounter(len(nodeNames))}
	for i, node := range nodeNames {
		w.ranks, w.allRanks = append(w.ranks, rank{node: node, arrived: map[string]int64{}}), append(w.allRanks, i)
	}
	return w
}

// Receive takes data that a rank has written to one of its pipes. It ignores lines that it cannot read.
func (w *Watcher) Receive(rank int, pipe string, data []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := &w.ranks[rank]
	if pipe == StackPipe {
		r.stackDump = append(r.stackDump, data...)
		r.stackDump = r.stackDump[max(0, len(r.stackDump)-maxStackDumpBytes):]
		return
	}
	for line := range bytes.Lines(data) {
		if len(r.partialReport) < maxReportBytes {
			r.partialReport = append(r.partialReport, line...)
		}
		if line[len(line)-1] == '\n' {
			var rep report
			if json.Unmarshal(r.partialReport, &rep) == nil {
				w.addReport(rank, rep, time.Now().UnixMicro())
			}
			r.partialReport = nil
		}
	}
}

// addReport records a report that has arrived now, which is in microseconds by the launcher's clock.
func (w *Watcher) addReport(rank int, rep report, now int64) {
	r := &w.ranks[rank]
	w.addUnwatchedReasons(rep)
	rep.Pending = slices.DeleteFunc(rep.Pending, func(c call) bool { return !w.inWorld(c.Members) })
	for name, members := range rep.Groups {
		if len(members) == 0 {
			members = w.allRanks
		}
		if w.inWorld(members) {
			w.groups[name] = members
		}
	}
	maps.Copy(r.arrived, rep.Arrived)

	offset := w.counter.updateClockOffset(r.node, now-rep.Sent)
	for _, s := range rep.Suspensions {
		w.counter.addSuspension(rank, span{s.start() + offset, s.end() + offset}, now)
	}
	for _, group := range slices.Sorted(maps.Keys(rep.Done)) {
		for _, done := range rep.Done[group] {
			seq, a := done[0], arrival{rank: rank, called: done[1] + offset, duration: done[2], untilNextCall: done[3]}
			w.counter.addArrival(group, len(w.groups[group]), seq, a)
		}
	}
	rep.Groups, rep.Arrived, rep.Done = nil, nil, nil
	r.last, r.hasReported, r.ticksSinceReport = rep, true, 0
	if now >= w.counter.deferUntil {
		w.countDeferred()
	}
}

func (w *Watcher) addUnwatchedReasons(rep report) {
	if rep.Renumbered {
		w.unwatchedReasons["the script's world does not have the launcher's RANK and WORLD_SIZE"] = true
	}
	for _, backend := range rep.Unrecorded {
		w.unwatchedReasons["PyTorch's flight recorder is off or does not cover the backend "+backend+" (it needs a recent torch, and a TORCH_FR_BUFFER_SIZE that is not 0)"] = true
	}
	for _, missing := range rep.MissingNames {
		w.unwatchedReasons["this version of PyTorch lacks a private name that Lockstep reads ("+missing+")"] = true
	}
}

func (w *Watcher) inWorld(ranks []int) bool {
	return !slices.ContainsFunc(ranks, func(i int) bool { return i < 0 || i >= len(w.ranks) })
}

// selectRanks returns those of the given ranks for which a condition holds.
func (w *Watcher) selectRanks(ranks []int, condition func(*rank) bool) []int {
	return slices.DeleteFunc(slices.Clone(ranks), func(i int) bool { return !condition(&w.ranks[i]) })
}

// countRanks returns for how many of the given ranks a condition holds.
func (w *Watcher) countRanks(ranks []int, condition func(*rank) bool) int {
	return len(w.selectRanks(ranks, condition))
}

// UnwatchedReasons returns the reasons why some process groups cannot be watched.
func (w *Watcher) UnwatchedReasons() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Sorted(maps.Keys(w.unwatchedReasons))
}

// WaitsWithException reports whether some rank waits while it handles an exception that it has not printed.
func (w *Watcher) WaitsWithException() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.countRanks(w.allRanks, func(r *rank) bool { return r.last.Handling != nil && r.isWaiting() }) > 0
}

// RecordExit records how a rank has ended, in words such as "exited with status 0", and whether that was
// a secondary failure.
func (w *Watcher) RecordExit(rank int, description string, secondaryFailure bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ranks[rank].exit, w.ranks[rank].secondaryFailure = description, secondaryFailure
}

// Where returns the innermost line of the user's code that a rank is known to be on, or "".
func (w *Watcher) Where(rank int) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.ranks[rank].where()
}

// Tick must be called once every [TickInterval]. It returns the rank that has been waiting longest, and for
// how long. The watcher counts ticks and reports instead of reading the clock, so that time for which
// the job is suspended does not count.
func (w *Watcher) Tick() (rank int, waited time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	longest := 0
	for i := range w.ranks {
		r := &w.ranks[i]
		if r.ticksSinceReport++; r.hasExited() {
			continue
		}
		if c, blocked := r.blockingCall(); blocked && c.Seconds > longest {
			rank, longest = i, c.Seconds
		}
	}
	return rank, time.Duration(longest) * time.Second
}
