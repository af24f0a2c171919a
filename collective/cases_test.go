package collective_test

import (
	"errors"
	"strconv"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/hint"
)

// parse reads tasks written as "id actor,actor cost after,after", with semicolons between them.
func parse(text string) (tasks []collective.Task) {
	list := func(field string) []string { return strings.FieldsFunc(field, func(r rune) bool { return r == ',' }) }
	for line := range strings.SplitSeq(text, "; ") {
		fields := append(strings.Split(line, " "), "")
		cost, _ := strconv.ParseInt(fields[2], 10, 64)
		tasks = append(tasks, collective.Task{ID: fields[0], Actors: list(fields[1]), Cost: cost, After: list(fields[3])})
	}
	return tasks
}

func TestCases(t *testing.T) {
	for _, c := range []struct {
		why, tasks      string
		opts            collective.Options
		makespan, bound int64
	}{
		{"with no barriers, short tasks pass a long one", "a 0,1 4; b 2,3 2; c 2,3 2", collective.Options{}, 4, 4},
		{"a barrier holds them up", "a 0,1 4; b 2,3 2; c 2,3 2", collective.Options{Waves: true, Effort: 2}, 6, 4},
		{"waves put like costs together", "a 0 9; b 1 1; c 0 1; d 1 9", collective.Options{Waves: true}, 10, 10},
		{"three actors make one pair at a time", "a 0,1 5; b 1,2 5; c 2,0 5", collective.Options{Effort: 1}, 15, 15},
		{"a chain counts though no actor has all of it", "c 2 3 b; b 1 3 a; a 0 3", collective.Options{Effort: 1}, 9, 9},
		{"a pipeline must fill", "a 0 2; b 0 2; c 1 3 a; d 1 3 b", collective.Options{Effort: 1}, 8, 8},
		{"a dispatch starts what it can", "a 0 1; b 1 1 a; c 2 9 b; d 1 5", collective.Options{Effort: 1}, 15, 11},
		{"the search leaves actor 1 waiting for b", "a 0 1; b 1 1 a; c 2 9 b; d 1 5", collective.Options{}, 11, 11},
		{"free tasks keep their dependencies", "c 0 0 b; b 1 0 a; a 0 0", collective.Options{}, 0, 0},
	} {
		if s := checkedPlan(t, parse(c.tasks), c.opts).Summary; s.Makespan > c.makespan || s.LowerBound != c.bound {
			t.Errorf("%s: makespan %d and bound %d, want %d and %d", c.why, s.Makespan, s.LowerBound, c.makespan, c.bound)
		}
	}
}

func TestInvalidTasks(t *testing.T) {
	for _, c := range []struct {
		tasks string
		index int
		want  string
	}{
		{"a 0 1; b 0 1; a 1 1", 2, `task "a": an earlier task has the same id`},
		{"a 0 1;  0 1", 1, "task at index 1: it has no id"},
		{"a , 1", 0, `task "a": it has no actors`},
		{"a 0,1,0 1", 0, `task "a": it lists the actor "0" twice`},
		{"a 0 -1", 0, `task "a": its cost is negative: -1`},
		{"a 0 1; b 1 9223372036854775807", 1, `task "b": with it the costs add up to more than 2^60`},
		{"a 0 1 z", 0, `task "a": it follows "z", but no task has that id`},
		{"a 0 1 a", 0, `task "a": it is in a dependency cycle: "a" after "a"`},
		{"a 0 1 b; b 0 1 d,c; c 0 1 b; d 0 1", 1, `task "b": it is in a dependency cycle: "b" after "c" after "b"`},
	} {
		_, err := collective.NewPlan(parse(c.tasks), collective.Options{})
		bad, ok := errors.AsType[*collective.TaskError](err)
		if !ok || bad.Index != c.index || err.Error() != c.want || hint.Of(err) == "" {
			t.Errorf("%s: got %v, want %s", c.tasks, err, c.want)
		}
	}
}

func TestCheckRefusesCorruptPlans(t *testing.T) {
	type plan = collective.Plan
	tasks := parse("a 0,1 3; b 1,2 2 a; c 3 1 b; d 4 1")
	for _, c := range []struct {
		want    string
		waves   bool
		corrupt func(*plan)
	}{
		{"orders 3 tasks", false, func(p *plan) { p.Order = p.Order[1:] }},
		{"twice or out of range", false, func(p *plan) { p.Order[1] = p.Order[0] }},
		{"twice or out of range", false, func(p *plan) { p.Order[0] = 4 }},
		{"ascending start", false, func(p *plan) { p.Order = []int{0, 1, 2, 3} }},
		{`"c" does not come after "b"`, false, func(p *plan) { p.Order, p.Starts[2] = []int{2, 0, 3, 1}, 0 }},
		{`"b" would start at 3, not at 2`, false, func(p *plan) { p.Starts[1] = 2 }},
		{`"c" would start at 5, not at 6`, false, func(p *plan) { p.Starts[2] = 6 }},
		{"summary says 5", false, func(p *plan) { p.Summary.Makespan = 5 }},
		{"miscounts tasks or actors", false, func(p *plan) { p.Summary.Actors++ }},
		{"wrong bottleneck", false, func(p *plan) { p.Summary.Bottleneck = "0" }},
		{"do not ascend", false, func(p *plan) { p.Summary.LowerBound = 7 }},
		{"do not ascend", false, func(p *plan) { p.Summary.Baseline = 5 }},
		{"not asked for", false, func(p *plan) { p.Waves, p.Summary.Waves = [][]int{p.Order}, 1 }},
		{"miscounts the waves", true, func(p *plan) { p.Summary.Waves++ }},
		{"cut into pieces", true, func(p *plan) { p.Waves[0] = p.Waves[0][1:] }},
		{"wave is empty", true, func(p *plan) { p.Waves, p.Summary.Waves = append(p.Waves, nil), 4 }},
		{`"c" does not come after "b"`, true, func(p *plan) { p.Waves, p.Summary.Waves = [][]int{{0, 3}, {1, 2}}, 2 }},
	} {
		opts := collective.Options{Waves: c.waves}
		p := checkedPlan(t, tasks, opts)
		c.corrupt(p)
		if err := collective.Check(tasks, opts, p); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %s", err, c.want)
		}
	}

	tasks = parse("a 0,1 1; b 1,2 1")
	p := checkedPlan(t, tasks, collective.Options{Waves: true})
	p.Waves, p.Summary.Waves = [][]int{p.Order}, 1
	if err := collective.Check(tasks, collective.Options{Waves: true}, p); err == nil || !strings.Contains(err.Error(), `actor "1" twice`) {
		t.Errorf("a wave with a conflict gave %v", err)
	}
}
