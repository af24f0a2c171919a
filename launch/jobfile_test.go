package launch_test

import (
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch"
)

const jobFile = `version: 1
max_restarts: 2
stall-timeout: 10m
env: {LR: 1e-3, TOKEN: }
x-small: &small {cpus: 0.5, gpus: 0.25}
roles:
  trainer:
    command: python train.py --name 'a b'
    count: 4.0
    gpus: 1
  rollout:
    <<: *small
    command: [./serve, --seed, 007, $HOME]
    resources: {ssd: 1}
    env:
      DEBUG: true
placement:
  - together: [trainer]
  - spread: rollout
`

func TestReadJobHoweverItWasSaved(t *testing.T) {
	t.Setenv("TOKEN", "secret")
	want := launch.Job{
		Roles: []launch.Role{
			{
				Name: "trainer", Count: 4, Command: []string{"python", "train.py", "--name", "a b"},
				Env: []string{"LR=1e-3", "TOKEN=secret"}, Resources: cluster.Resources{CPUs: 1, GPUs: 1},
			},
			{
				Name: "rollout", Count: 1, Command: []string{"./serve", "--seed", "007", "$HOME"},
				Env:       []string{"LR=1e-3", "TOKEN=secret", "DEBUG=true"},
				Resources: cluster.Resources{CPUs: 0.5, GPUs: 0.25, Custom: map[string]float64{"ssd": 1}},
			},
		},
		Groups:      []cluster.Group{{Roles: []string{"trainer"}, Placement: cluster.Together}, {Roles: []string{"rollout"}, Placement: cluster.Spread}},
		MaxRestarts: 2, StallTimeout: 10 * time.Minute,
	}
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(jobFile)
	for _, text := range []string{jobFile, "\uFEFF" + jobFile, strings.ReplaceAll(jobFile, "\n", "\r\n"), utf16, "---\n" + jobFile + "---\n"} {
		if got, err := launch.ReadJob("job.yaml", strings.NewReader(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%.20q: got %+v, %v", text, got, err)
		}
	}
}

func TestMistakesAreReportedWithTheirLine(t *testing.T) {
	t.Setenv("TOKEN", "")
	for _, c := range []struct{ from, to, want string }{
		{"count:", "cuont:", `:9: role trainer has no key "cuont"; did you mean count?`},
		{"gpus: 1", "gpu: 1", `:10: role trainer has no key "gpu"; did you mean gpus?`},
		{"roles:", "Roles:", `:6: the job has no key "Roles"; did you mean roles?`},
		{"count: 4.0", "replicas: 4", "choose from command, count"},
		{"count: 4.0", "count: 0", ":9: count must be a whole number of at least 1"},
		{"count: 4.0", "count: four", `:9: count must be a number, not "four"`},
		{"gpus: 1", "gpus: 1.5", ":10: a rank cannot have 1.5 GPUs"},
		{"gpus: 1", "count: 1", `:10: mapping key "count" already defined at line 9`},
		{"    gpus: 1", "\tgpus: 1", ":10: the line is indented with a tab"},
		{"    gpus: 1", "\u00a0\u00a0\u00a0\u00a0gpus: 1", ":10: the line has a no-break space"},
		{"a b", "caf\xe9", ":8: the text is not UTF-8"},
		{"python train.py", "train.py", `:8: "train.py" is not a program`},
		{"[./serve,", "[python serve,", `:13: "python serve" is not a program`},
		{"ssd: 1", "GPU: 1", ":14: GPU is not a custom resource"},
		{"stall-timeout: 10m", "grace: 0s", ":3: grace must be more than zero"},
		{"10m", "600", `:3: stall-timeout must be a duration, not "600"`},
		{"[trainer]", "[traner]", `:18: there is no role "traner"; did you mean trainer?`},
		{"[trainer]", "[rollout]", ":19: role rollout is placed twice"},
		{"- spread", "- sprad", `:19: a placement has no key "sprad"; did you mean spread?`},
		{"'a b'", "'a b", ":8: cannot split the command"},
		{"'a b'", "a | tee log", `:8: no shell reads the command, so "|"`},
		{"'a b'", "$NAME", `so "$NAME" would be`},
		{"python train", "X=1 python train", `so "X=1" would be`},
		{"    command: python train.py --name 'a b'\n", "", ":7: role trainer has no command"},
		{"007", "{a: b}", ":13: each word of a command must be text"},
		{"DEBUG: true", "- DEBUG=1", ":15: env must be keys with values"},
		{"DEBUG: true", "LOCKSTEP_UNSET:", ":16: LOCKSTEP_UNSET has no value"},
		{"version: 1", "version: 2\nnovelty: 1", ":1: the file has version 2"},
		{"placement:", "---\nplacement:", ":17: a second document begins"},
		{jobFile, "# nothing\n", ": the file is empty"},
		{jobFile, "version: 1\n", ":1: the job has no roles"},
		{jobFile, strings.Repeat("[", 100_000), "exceeded max depth"},
		{jobFile, strings.Repeat("#", 2<<20), "at most 1 MiB"},
		{jobFile, aliased(1000), "more than 100000 values"},
	} {
		_, err := launch.ReadJob("job.yaml", strings.NewReader(strings.Replace(jobFile, c.from, c.to, 1)))
		if got := fmt.Sprintf("%v; %s", err, hint.Of(err)); !strings.HasPrefix(got, "job.yaml") || !strings.Contains(got, c.want) || hint.Of(err) == "" {
			t.Errorf("%.30q: got %q, want %q", c.to, got, c.want)
		}
	}
}

// aliased returns a small file that stands for n*n words.
func aliased(n int) string {
	text := []byte("x-r: &r {command: [" + strings.Repeat("a,", n) + "]}\nroles:\n")
	for i := range n {
		text = fmt.Appendf(text, "  r%d: *r\n", i)
	}
	return string(text)
}

func FuzzReadJob(f *testing.F) {
	f.Add(strings.Replace(jobFile, "TOKEN: ", "TOKEN: x", 1))
	f.Add("roles: &a {r: *a, <<: *a}")
	f.Fuzz(func(t *testing.T, text string) {
		job, err := launch.ReadJob("job.yaml", strings.NewReader(text))
		if err != nil && !strings.HasPrefix(err.Error(), "job.yaml") || err == nil && len(job.Roles) == 0 {
			t.Fatalf("got %+v, %v", job, err)
		}
		for _, role := range job.Roles {
			if err == nil && (role.Count < 1 || len(role.Command) == 0) {
				t.Fatalf("accepted %+v", role)
			}
		}
	})
}
