package pack_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/pack"
)

var update = flag.Bool("update", false, "rewrite the plans in testdata/cases.txt")

func TestCases(t *testing.T) {
	const path = "testdata/cases.txt"
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	cases := strings.Split(strings.TrimSpace(string(text)), "\n\n")
	for i, c := range cases[1:] {
		head, want, _ := strings.Cut(c, "\n----")
		job := head[strings.LastIndexByte(head, '\n')+1:]
		got := describe(t, job)
		if cases[i+1] = head + "\n----" + got; got != want && !*update {
			t.Errorf("%s\ngot:%s\nwant:%s", job, got, want)
		}
	}
	if *update {
		if err := os.WriteFile(path, []byte(strings.Join(cases, "\n\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}

// describe plans a job, given as its lengths and its options in JSON.
func describe(t *testing.T, job string) string {
	var (
		lengths []int32
		opts    pack.Options
	)
	decoder := json.NewDecoder(strings.NewReader(job))
	decoder.DisallowUnknownFields()
	for _, part := range []any{&lengths, &opts} {
		if err := decoder.Decode(part); err != nil {
			t.Fatalf("%s: %v", job, err)
		}
	}
	newPlan := pack.NewPlan
	if opts.Prefixes != nil || opts.Sizes != nil {
		newPlan = pack.NewStep
	}
	plan, err := newPlan(lengths, opts)
	if err != nil {
		return "\nerror: " + err.Error()
	}
	opts.Accum = plan.Accum
	if err := pack.Check(lengths, opts, plan); err != nil {
		t.Errorf("%s: %v", job, err)
	}

	var out strings.Builder
	for b := range len(plan.Offsets) - 1 {
		if b%plan.Ranks == 0 {
			out.WriteString("\n")
		} else {
			out.WriteString(" |")
		}
		for i := plan.Offsets[b]; i < plan.Offsets[b+1]; i++ {
			length := lengths[plan.Samples[i]]
			fmt.Fprint(&out, " ", length)
			switch {
			case (opts.Shared != nil || opts.Prefixes != nil || opts.ContextParallel) && plan.Lengths[i] < length:
				fmt.Fprintf(&out, "[%d:%d]", plan.Starts[i], plan.Starts[i]+plan.Lengths[i])
			case plan.Starts != nil && plan.Starts[i] > 0:
				fmt.Fprintf(&out, "[%d:]", plan.Starts[i])
			}
		}
		if slices.Contains(plan.Filler, int32(b)) {
			out.WriteString("*")
		}
	}
	if s := plan.Summary; s.EmptySamples+s.TooLongSamples+s.DropLastSamples > 0 {
		fmt.Fprintf(&out, "\nempty %d, too long %d (%d tokens lost), dropped last %d",
			s.EmptySamples, s.TooLongSamples, s.TooLongTokensLost, s.DropLastSamples)
	}
	if s := plan.Summary; s.Time > 0 {
		fmt.Fprintf(&out, "\ntime %d, at least %d", s.Time, s.MinTime)
	}
	if fetched := plan.Summary.FetchedTokens; fetched > 0 {
		fmt.Fprintf(&out, "\nfetched %d", fetched)
	}
	return out.String()
}
