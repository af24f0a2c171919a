package waiting

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

const (
	maxParagraphs = 8
	libraryFrames = 3 // shown inside the user's innermost
	outerFrames   = 3 // and around it
)

// Describe words a diagnosis, with the stacks that its silent ranks have sent since. It also
// returns the line that the first culprit is on.
func (w *Watch) Describe(d *Diagnosis) (text hint.Text, where string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, i := range d.Silent {
		d.ranks[i].dump, w.ranks[i].dump = w.ranks[i].dump, nil
	}
	text = hint.Textf("all ranks are in the same call, so the network or a GPU may be at fault")
	if len(d.Culprits) > 0 {
		first, verb := &d.ranks[d.Culprits[0]], "has"
		if where = first.where(); len(d.Culprits) > 1 {
			verb = "have"
		}
		if d.raised {
			where = cmp.Or(first.last.Handling.Stack.where(first.last.Directory), where)
		}
		text = hint.Textf("%s%s %s %s", Ranks(d.Culprits), d.nodeOf(d.Culprits), verb, d.fault)
	}

	var order []string // of the paragraphs, each for the ranks that are alike
	alike := map[string][]int{}
	involved := slices.Concat(d.Culprits, slices.Sorted(maps.Keys(d.awaiting)))
	for _, i := range slices.Concat(involved, slices.Concat(slices.Collect(maps.Values(d.awaiting))...)) {
		if paragraph := strings.Join(d.paragraph(i), "\x00"); alike[paragraph] == nil {
			order, alike[paragraph] = append(order, paragraph), []int{i}
		} else if !slices.Contains(alike[paragraph], i) {
			alike[paragraph] = append(alike[paragraph], i)
		}
	}
	for _, paragraph := range order[:min(len(order), maxParagraphs)] {
		lines := strings.Split(paragraph, "\x00")
		text = append(text, hint.Break, "  "+Ranks(alike[paragraph])+": "+lines[0])
		for _, line := range lines[1:] {
			text = append(text, hint.Break, "      "+line)
		}
	}
	if more := len(order) - maxParagraphs; more > 0 {
		text = append(text, hint.Break, fmt.Sprintf("  and %d more stacks", more))
	}
	return text, where
}

// Exceptions words the exceptions that ranks were still handling when they were last heard. Python
// has not printed these, and never will if the ranks are stopped.
func (w *Watch) Exceptions() (text hint.Text) {
	w.mu.Lock()
	defer w.mu.Unlock()
	var order []string
	alike := map[string][]int{}
	for i := range w.ranks {
		if last := &w.ranks[i].last; last.Handling != nil {
			words := strings.TrimSpace(last.Handling.Text)
			if where := last.Handling.Stack.where(last.Directory); where != "" {
				words = "raised at " + where + ":\n" + words
			}
			if alike[words] = append(alike[words], i); len(alike[words]) == 1 {
				order = append(order, words)
			}
		}
	}
	for _, words := range order[:min(len(order), maxParagraphs)] {
		text = append(text, hint.Break, "  "+Ranks(alike[words])+": still handling an exception, ")
		for i, line := range strings.Split(words, "\n") {
			if i > 0 {
				text = append(text, hint.Break, "      ")
			}
			text = append(text, line)
		}
	}
	return text
}

func (d *Diagnosis) nodeOf(ranks []int) string {
	node := d.ranks[ranks[0]].node
	if slices.ContainsFunc(ranks, func(i int) bool { return d.ranks[i].node != node }) {
		return ""
	}
	return " on " + node
}

// paragraph says what a rank is doing, and then gives the frames near the user's innermost.
func (d *Diagnosis) paragraph(i int) []string {
	r := &d.ranks[i]
	s := r.stack()
	state := "running"
	switch c, waits := r.waitsIn(); {
	case r.ending != "":
		state = r.ending
	case r.silent() && s == nil:
		state = "does not answer, so it is suspended or its node is frozen"
	case r.silent():
		state = "in native code that holds the interpreter lock"
	case r.last.Final:
		state = "exiting"
	case !r.heard:
		state = "has not imported torch"
	case waits:
		state = "waiting in " + c.Call
		switch {
		case c.Group != "" && !c.P2P:
			state = fmt.Sprintf("%s, call %d of %s", strings.TrimSpace(state+" "+c.Arguments), c.Seq, c.Group)
		case c.Call == newGroup && c.Members != nil:
			state += fmt.Sprintf(" of %s, which is its group %d", Ranks(c.Members), c.Seq)
		default:
			state = strings.TrimSpace(state + " " + c.Arguments)
		}
		if missing := d.awaiting[i]; len(missing) > 0 {
			state += ", for " + Ranks(missing)
		}
	}
	lines, own := []string{state}, s.own()
	if own >= 0 {
		lines[0] += ", at " + r.where()
	}
	if _, waits := d.awaiting[i]; waits && !slices.Contains(d.Culprits, i) {
		return lines
	}
	for n, f := range s {
		if n < libraryFrames || own >= 0 && own <= n && n <= own+outerFrames {
			lines = append(lines, f.place(r.last.Directory)+" in "+cmp.Or(f.Function, "?"))
		}
	}
	return lines
}

// Ranks lists some, as in "ranks 0, 2-5".
func Ranks(ranks []int) string {
	const maxRuns = 8
	ranks = slices.Compact(slices.Sorted(slices.Values(ranks)))
	if len(ranks) == 1 {
		return fmt.Sprint("rank ", ranks[0])
	}
	var runs []string
	for rest := ranks; len(rest) > 0; {
		if len(runs) == maxRuns {
			return fmt.Sprintf("ranks %s and %d more", strings.Join(runs, ", "), len(rest))
		}
		n := 1
		for n < len(rest) && rest[n] == rest[0]+n {
			n++
		}
		run := fmt.Sprint(rest[0])
		if n > 1 {
			run += fmt.Sprint("-", rest[n-1])
		}
		runs, rest = append(runs, run), rest[n:]
	}
	return "ranks " + strings.Join(runs, ", ")
}
