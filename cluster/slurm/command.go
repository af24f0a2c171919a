package slurm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
)

// grace is how long Slurm gets to wind something up. It takes longer only if a node is lost or
// the site's epilog is slow, and then it finishes without us.
const grace = 5 * time.Second

// command prepares one of Slurm's commands, which is interrupted when ctx or this process ends.
// It must be started and awaited on a locked thread, as Linux takes the thread for the parent.
func command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = slices.DeleteFunc(os.Environ(), meddles)
	cmd.SysProcAttr = tether()
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.WaitDelay = grace
	return cmd
}

// Slurm's commands take options from the environment, where an enclosing job leaves its own.
// They keep only the way to the controller, and the defaults that a user sets for salloc.
var (
	slurmVariable = regexp.MustCompile(`^(SLURM|SRUN|SQUEUE|SCANCEL|SCONTROL|SBCAST)_|^CUDA_VISIBLE_DEVICES=`)
	keptVariable  = regexp.MustCompile(`^SLURM_(CONF|CONF_SERVER|JWT)=`)
)

func meddles(variable string) bool {
	return slurmVariable.MatchString(variable) && !keptVariable.MatchString(variable)
}

// option returns "" for an option without a value, which [startClient] leaves out.
func option(name, value string) string {
	if value == "" {
		return ""
	}
	return name + "=" + value
}

// run returns the output of a command that ends by itself.
func run(ctx context.Context, args ...string) (string, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var stdout, stderr bytes.Buffer
	cmd := command(ctx, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); ctx.Err() != nil {
		return "", context.Cause(ctx)
	} else if err != nil {
		if stderr.Len() == 0 { // scontrol complains on either
			stderr = stdout
		}
		return "", failure(args[0], err, strings.Split(strings.TrimSpace(stderr.String()), "\n"))
	}
	return stdout.String(), nil
}

func show(ctx context.Context, what ...string) ([]record, error) {
	text, err := run(ctx, append([]string{"scontrol", "--all", "--details", "--oneliner", "show"}, what...)...)
	return parseRecords(text), err
}

// showSteps lists a job's steps. scontrol takes it for an error if there are none.
func showSteps(ctx context.Context, job string) ([]record, error) {
	steps, err := show(ctx, "step", job)
	if err != nil && strings.HasSuffix(err.Error(), ". not found") {
		return nil, nil
	}
	return steps, err
}

// failure prefers what a command said to how it ended.
func failure(program string, err error, said []string) error {
	if errors.Is(err, exec.ErrNotFound) {
		return hint.With(fmt.Errorf("%s, one of Slurm's commands, is not on the PATH", program),
			"run this on a login node of the cluster, or choose another engine")
	}
	var parts []string
	for _, line := range said {
		if line = strings.TrimPrefix(strings.TrimPrefix(line, program+": "), "error: "); line != "" {
			parts = append(parts, line)
		}
	}
	if parts == nil {
		return fmt.Errorf("%s: %w", program, err)
	}
	return fmt.Errorf("%s: %s", program, strings.Join(parts, "; "))
}

// slower spaces out questions to the controller, which a whole site shares.
func slower(pause time.Duration) time.Duration {
	return min(max(2*pause, 20*time.Millisecond), 10*time.Second)
}

// awaitGone waits until listed reports false, or grace has passed.
func awaitGone(ctx context.Context, listed func() (bool, error)) error {
	deadline := time.After(grace)
	for pause := slower(0); ; pause = slower(pause) {
		if still, err := listed(); !still || err != nil {
			return err
		}
		select {
		case <-time.After(pause):
		case <-deadline:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
