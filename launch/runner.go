package launch

import (
	"cmp"
	"context"
	"io"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/label"
	"github.com/lockstep/lockstep/launch/internal/waiting"
)

// A rankRunner starts the processes of ranks, and sends their output to the console and the logs.
type rankRunner struct {
	job     Job
	console *label.Console
	logDir  string // this run's own directory within Job.LogDir, or "" for no logs
}

// run runs a rank on its worker until the process ends. If ctx ends first, the process is killed.
func (rr rankRunner) run(ctx context.Context, w *world, r *rank) error {
	var closers []io.Closer
	defer func() {
		for _, c := range closers {
			c.Close()
		}
	}()
	output := func(t *tail, stream Streams, consoleStream label.Stream, logName string) io.Writer {
		writers := []io.Writer{t}
		add := func(w io.WriteCloser) { writers, closers = append(writers, w), append(closers, w) }
		if rr.job.hiddenStreams(r.localRank)&stream == 0 {
			add(rr.console.Writer(consoleStream, r.label()))
		}
		if rr.logDir != "" {
			add(openLog(rankLogDirectory(rr.logDir, w, r), logName, rr.console))
		}
		return io.MultiWriter(writers...)
	}

	args, isPython := rr.arguments(r.role)
	return r.worker.Run(ctx, cluster.Command{
		Args:    args,
		Env:     rankEnvironment(rr.job, w, r.position),
		Dir:     rr.job.Dir,
		Private: rr.privateDirectory(w, r),
		Stdout:  output(&r.stdout, Stdout, label.Stdout, "stdout.log"),
		Stderr:  output(&r.stderr, Stderr, label.Stderr, "stderr.log"),
		Signals: r.signals,
		// Python is signalled alone, because a DataLoader fails when its workers get a signal, and that
		// would spoil the checkpoint. Any other command may be a wrapper around the trainer, so its
		// whole process group is signalled.
		SignalGroup: !isPython,
	})
}

var pythonInterpreter = regexp.MustCompile(`(^|/)python[\d.]*$`)

// arguments returns the command line of a role's ranks, and whether it runs Python. Python is run
// unbuffered, because a rank whose output waits in a buffer would seem to have stalled.
func (rr rankRunner) arguments(role Role) (args []string, isPython bool) {
	program := role.Command[0]
	if !pythonInterpreter.MatchString(program) {
		return role.Command, false
	} else if program == "python" {
		program = cmp.Or(rr.job.Python, "python3")
	}
	return slices.Concat([]string{program, "-u"}, role.Command[1:]), true
}

// privateDirectory describes a rank's temporary directory, which no other user can read. It holds the
// observer's code and pipes, and the traceback that PyTorch's @record writes unless that goes to the logs.
func (rr rankRunner) privateDirectory(w *world, r *rank) *cluster.Private {
	errorFile := "error.json"
	if rr.logDir != "" && r.worker.Node.Here {
		errorFile = filepath.Join(rankLogDirectory(rr.logDir, w, r), errorFile)
	}
	private := &cluster.Private{Paths: map[string]string{"TORCHELASTIC_ERROR_FILE": errorFile}}
	if !rr.job.NoWatch {
		private.Files, private.SearchPath = waiting.ObserverFiles, "PYTHONPATH"
		private.Pipes, private.Hear = []string{waiting.ReportPipe, waiting.StackPipe}, r.onPipeData
	}
	return private
}
