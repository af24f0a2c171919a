package waiting

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// A note is one line of JSON from an observer. Times are in microseconds, by the node's clock.
type note struct {
	Sent      int64
	Final     bool // Python is exiting
	Joined    bool // it has a process group
	Directory string
	Stack     stack      // of the main thread if it may be stuck, or of the exception that ended it
	Pending   []call     // those that it may be waiting in, oldest first
	Handling  *exception // in a finally or except block
	Loader    *Loader
	Pauses    spans // in which the rank was suspended, since its last note

	// These say why some process groups cannot be watched.
	Renumbered bool     // the script's world has other ranks than the launcher's
	Unrecorded []string // backends

	// These hold what is new, by group.
	Groups  map[string][]int // the members; none stands for all ranks
	Arrived map[string]int64
	Done    map[string][][4]int64 // number, time of the call, duration and time to the next call, or -1
}

// A call is an operation that has not finished. One that has no Group is known from the stack alone.
type call struct {
	Group, Call string
	Arguments   string // those that all members must agree on
	Seq         int64  // within the group; for new_group, how many groups the rank has made before
	P2P         bool
	Peer        int   // within the group, or -1
	Members     []int // of a call that has no Group, if it cannot end without all of them
	Seconds     int
}

const newGroup = "new_group"

type exception struct {
	Text  string
	Stack stack
}

// A Loader holds a PackedLoader's totals, without its first step.
type Loader struct {
	Seconds float64 // that the training loop waited for batches
	Elapsed float64 // in its steps, with loading, training and waiting
	// The modelled cost of this rank's batches, of the mean rank's, and of each step's costliest.
	Own, Mean, Most float64
}

// A stack has its innermost frame first.
type stack []frame

type frame struct {
	File, Function string
	Line           int
}

var library = regexp.MustCompile(`^<|/(site|dist)-packages/|/lib(64)?/python3[\d.]+t?/|/lockstep/_`)

func (f frame) place(directory string) string {
	if inside, err := filepath.Rel(directory, f.File); err == nil && filepath.IsLocal(inside) && !library.MatchString(f.File) {
		f.File = inside
	} else if at := library.FindAllStringIndex(f.File, -1); at != nil && f.File[at[len(at)-1][1]-1] == '/' {
		f.File = f.File[at[len(at)-1][1]:]
	}
	return fmt.Sprintf("%s:%d", strings.TrimPrefix(f.File, "site-packages/"), f.Line)
}

// own returns the index of the innermost frame of the user's code, or -1.
func (s stack) own() int {
	for i, f := range s {
		if !library.MatchString(f.File) {
			return i
		}
	}
	return -1
}

// where returns the innermost line of the user's code, or "".
func (s stack) where(directory string) string {
	if own := s.own(); own >= 0 {
		return s[own].place(directory)
	}
	return ""
}

var dumpedFrame = regexp.MustCompile(`(?m)^  File "(.*)", line (\d{1,9}) in (.*)$`)

// parseDump reads the last stack that Python's faulthandler wrote.
func parseDump(text string) (s stack) {
	text = text[max(0, strings.LastIndex(text, "(most recent call first)")):]
	for _, match := range dumpedFrame.FindAllStringSubmatch(text, -1) {
		line, _ := strconv.Atoi(match[2])
		s = append(s, frame{match[1], match[3], line})
	}
	return s
}
