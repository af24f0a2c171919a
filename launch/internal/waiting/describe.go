package waiting

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

// These limits keep a diagnosis to about one screen, however many ranks the job has.
const (
	maxParagraphs = 8 // each describes a set of ranks that are in the same state
	maxRankRanges = 8 // in one list of ranks
	innerFrames   = 3 // of a stack, from the innermost frame outwards
	callerFrames  = 3 // of a stack, outside the innermost frame of the user's code
)

// Describe puts a diagnosis into words, with the stacks that its unresponsive ranks have sent since the
// diagnosis was made. It also returns the line of code that the first culprit is on.
func (w *Watcher) Describe(d *Diagnosis) (text hint.Text, where string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, i := range d.Unresponsive {
		d.ranks[i].stackDump, w.ranks[i].stackDump = w.ranks[i].stackDump, nil
	}
	text = hint.Textf("all ranks are in the same call, so the network or a GPU may be at fault")
	if len(d.Culprits) > 0 {
		first, verb := &d.ranks[d.Culprits[0]], "has"
		if where = first.where(); len(d.Culprits) > 1 {
			verb = "have"
		}
		if d.faultIsException {
			where = cmp.Or(first.last.Handling.Stack.where(first.last.Directory), where)
		}
		text = hint.Textf("%s%s %s %s", formatRanks(d.Culprits), d.describeNode(d.Culprits), verb, d.fault)
	}

	involved := slices.Concat(d.Culprits, slices.Sorted(maps.Keys(d.waitsFor)), d.awaitedRanks())
	paragraphs, omitted := formatParagraphs(involved, d.describeRank)
	text = append(text, paragraphs...)
	if omitted > 0 {
		text = append(text, hint.Break, fmt.Sprintf("  and %d more stacks", omitted))
	}
	return text, where
}

// DescribeExceptions lists the exceptions that ranks were still handling at their last report. Python has not
// printed these exceptions, and it never will if the ranks are stopped.
func (w *Watcher) DescribeExceptions() hint.Text {
	w.mu.Lock()
	defer w.mu.Unlock()
	handling := w.selectRanks(w.allRanks, func(r *rank) bool { return r.last.Handling != nil })
	text, _ := formatParagraphs(handling, func(i int) []string {
		last := &w.ranks[i].last
		message := strings.TrimSpace(last.Handling.Text)
		if where := last.Handling.Stack.where(last.Directory); where != "" {
			message = "raised at " + where + ":\n" + message
		}
		return strings.Split("still handling an exception, "+message, "\n")
	})
	return text
}

// formatParagraphs prints the lines that describe each rank as an indented paragraph. Ranks with the same lines
// share one paragraph. It also returns how many paragraphs it has left out.
func formatParagraphs(ranks []int, describe func(rank int) []string) (text hint.Text, omitted int) {
	type paragraph struct {
		lines []string
		ranks []int
	}
	var paragraphs []*paragraph
	byLines, seen := map[string]*paragraph{}, map[int]bool{}
	for _, i := range ranks {
		if seen[i] {
			continue
		}
		seen[i] = true
		lines := describe(i)
		key := strings.Join(lines, "\x00")
		if byLines[key] == nil {
			byLines[key] = &paragraph{lines: lines}
			paragraphs = append(paragraphs, byLines[key])
		}
		byLines[key].ranks = append(byLines[key].ranks, i)
	}
	for _, p := range paragraphs[:min(len(paragraphs), maxParagraphs)] {
		text = append(text, hint.Break, "  "+formatRanks(p.ranks)+": "+p.lines[0])
		for _, line := range p.lines[1:] {
			text = append(text, hint.Break, "      "+line)
		}
	}
	return text, max(len(paragraphs)-maxParagraphs, 0)
}

// describeNode returns " on NODE" if all of the ranks are on one node, and otherwise "".
func (d *Diagnosis) describeNode(ranks []int) string {
	node := d.ranks[ranks[0]].node
	if slices.ContainsFunc(ranks, func(i int) bool { return d.ranks[i].node != node }) {
		return ""
	}
	return " on " + node
}

// describeRank returns a line that says what a rank is doing. Unless the rank merely waits for others, more
// lines follow with the most useful frames of its stack.
func (d *Diagnosis) describeRank(i int) []string {
	r := &d.ranks[i]
	s := r.stack()
	lines, userFrame := []string{d.describeState(i)}, s.innermostUserFrame()
	if userFrame >= 0 {
		lines[0] += ", at " + r.where()
	}
	if _, waits := d.waitsFor[i]; waits && !slices.Contains(d.Culprits, i) {
		return lines
	}
	for n, f := range s {
		if n < innerFrames || userFrame >= 0 && userFrame <= n && n <= userFrame+callerFrames {
			lines = append(lines, f.location(r.last.Directory)+" in "+cmp.Or(f.Function, "?"))
		}
	}
	return lines
}

func (d *Diagnosis) describeState(i int) string {
	r := &d.ranks[i]
	c, blocked := r.blockingCall()
	switch {
	case r.hasExited():
		return r.exit
	case r.isUnresponsive() && r.stack() == nil:
		return "does not answer, so it is suspended or its node is frozen"
	case r.isUnresponsive():
		return "in native code that holds the interpreter lock"
	case r.last.Final:
		return "exiting"
	case !r.hasReported:
		return "has not imported torch"
	case !blocked:
		return "running"
	case len(d.waitsFor[i]) > 0:
		return "waiting in " + describeCall(c) + ", for " + formatRanks(d.waitsFor[i])
	}
	return "waiting in " + describeCall(c)
}

func describeCall(c call) string {
	withArguments := strings.TrimSpace(c.Name + " " + c.Arguments)
	switch {
	case c.Group != "" && !c.P2P:
		return fmt.Sprintf("%s, call %d of %s", withArguments, c.Seq, c.Group)
	case c.Name == newGroupCall && c.Members != nil:
		return fmt.Sprintf("%s of %s, which is its group %d", c.Name, formatRanks(c.Members), c.Seq)
	}
	return withArguments
}

// formatRanks lists ranks in ranges, as in "ranks 0, 2-5".
func formatRanks(ranks []int) string {
	ranks = slices.Compact(slices.Sorted(slices.Values(ranks)))
	if len(ranks) == 1 {
		return fmt.Sprint("rank ", ranks[0])
	}
	var ranges []string
	for rest := ranks; len(rest) > 0; {
		if len(ranges) == maxRankRanges {
			return fmt.Sprintf("ranks %s and %d more", strings.Join(ranges, ", "), len(rest))
		}
		n := 1
		for n < len(rest) && rest[n] == rest[0]+n {
			n++
		}
		text := fmt.Sprint(rest[0])
		if n > 1 {
			text += fmt.Sprint("-", rest[n-1])
		}
		ranges, rest = append(ranges, text), rest[n:]
	}
	return "ranks " + strings.Join(ranges, ", ")
}
