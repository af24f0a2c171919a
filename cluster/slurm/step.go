package slurm

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

// The names of steps that reserve their resources, and of those that share them.
const (
	reservingStep   = "lockstep"
	overlappingStep = "lockstep-shared"
)

// loader is each task's first program. `srun --bcast` would need none, but when its copy fails
// or is interrupted it leaves the partial file, and a step that holds its CPUs until the job ends.
//
//go:embed loader.sh
var loader string

const directoryHint = "each node needs a %s of its own, with room for the binary and the right to run it; " +
	"LOCKSTEP_SLURM_TMPDIR names another directory, and {Binary} must be a build of this program"

// A step is one srun, with one task on each of its nodes.
type step struct {
	job, id   string // as in "7" and "7.0"; the id comes from the loaders
	directory string // the loaders' private one
	srun      *client
	tasks     []task
}

type task struct{ node, greeting string }

func newStep(job string, count int, options, agentArgs []string) (s *step, err error) {
	s = &step{
		job:       job,
		directory: path.Join(cmp.Or(os.Getenv("LOCKSTEP_SLURM_TMPDIR"), "/tmp"), "lockstep-"+rand.Text()),
		tasks:     make([]task, count),
	}
	name := reservingStep
	if slices.Contains(options, "--overlap") {
		name = overlappingStep
	}
	s.srun, err = startClient("srun", slices.Concat([]string{
		"srun", "--jobid=" + job, "--job-name=" + name, "--quiet", "--label", "--mpi=none",
		fmt.Sprintf("--nodes=%d", count), fmt.Sprintf("--ntasks=%d", count), "--ntasks-per-node=1",
		"--mem=0",                                       // share the job's memory with its other steps
		"--disable-status",                              // pass an interrupt on to the tasks at once
		"--no-kill", "--kill-on-bad-exit=0", "--wait=0", // the others outlive a lost task or node
	}, options, []string{"/bin/sh", "-c", loader, "lockstep", s.directory}, agentArgs)...)
	return s, err
}

// load waits for the loaders, sends them the binary, and waits for the agents that they become.
func (s *step) load(ctx context.Context, binary string, waiting func(string)) error {
	defer s.srun.ignore()
	err := s.hearFromAll(ctx, func(t *task, text string) bool {
		words := strings.Fields(text)
		if len(words) != 3 || words[0] != "lockstep" { // a site's task prolog may print too
			return false
		}
		s.id, t.node = s.job+"."+words[1], words[2]
		return true
	}, func() error {
		if s.pending(ctx) {
			waiting(fmt.Sprintf("other steps of Slurm job %s hold the resources", s.job))
		}
		return nil
	})
	if err != nil {
		return s.explain(ctx, err)
	}

	if _, err := run(ctx, "sbcast", "--jobid="+s.id, binary, path.Join(s.directory, "lockstep")); err != nil {
		return s.explain(ctx, fmt.Errorf("shipping %s: %w", binary, err))
	}
	_, _ = io.WriteString(s.srun.input, "sent\n") // if srun has ended, its output says why

	return s.explain(ctx, s.hearFromAll(ctx, func(t *task, text string) bool {
		t.greeting = text
		return text != ""
	}, func() error { return nil }))
}

// explain adds the likeliest fix to an error that came from the nodes.
func (s *step) explain(ctx context.Context, err error) error {
	if err == nil || ctx.Err() != nil || s.id == "" && !strings.Contains(err.Error(), s.directory) {
		return err
	}
	return hint.With(err, directoryHint, path.Dir(s.directory))
}

var taskEnded = regexp.MustCompile(`^srun: error: (\S+: tasks? \d|Node failure on )`)

// hearFromAll passes each task's lines to accept, until that has taken one from every task.
func (s *step) hearFromAll(ctx context.Context, accept func(t *task, text string) bool, poll func() error) error {
	heard, lost := map[int]bool{}, false
	err := s.srun.read(ctx, func(l line) bool {
		if l.stderr {
			lost = taskEnded.MatchString(l.text)
		} else if i, text, ok := cutLabel(l.text, len(s.tasks)); ok && !heard[i] && accept(&s.tasks[i], text) {
			heard[i] = true
		}
		return lost || len(heard) == len(s.tasks)
	}, poll)
	if lost {
		return s.srun.failure(errors.New("a task ended"))
	}
	return err
}

// cutLabel splits a line of `srun --label` into the task's number and what it printed.
func cutLabel(line string, tasks int) (task int, text string, ok bool) {
	label, text, ok := strings.Cut(line, ": ")
	task, err := strconv.Atoi(strings.TrimLeft(label, " "))
	return task, text, ok && err == nil && 0 <= task && task < tasks
}

// pending asks the controller, since srun itself is silent for the first minute or two. A step
// that waits has neither an id nor a name yet.
func (s *step) pending(ctx context.Context) bool {
	steps, _ := showSteps(ctx, s.job)
	return slices.ContainsFunc(steps, func(r record) bool {
		return r["State"] == "PENDING" && strings.HasSuffix(r["SrunHost:Pid"], ":"+strconv.Itoa(s.srun.pid))
	})
}

// awaitEnd waits, after srun has ended, for the controller to free the step's resources.
func (s *step) awaitEnd(ctx context.Context) error {
	if s.id == "" {
		return nil
	}
	return awaitGone(ctx, func() (bool, error) {
		steps, err := showSteps(ctx, s.job)
		return slices.ContainsFunc(steps, func(r record) bool { return r["StepId"] == s.id }), err
	})
}

func refusedGRES(err error) bool {
	return err != nil && strings.Contains(err.Error(), "Invalid generic resource")
}
