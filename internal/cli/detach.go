package cli

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"io"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/ray"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch"
)

// An errand is what a detached driver is to do. Only the build that wrote it reads it.
type errand struct {
	Job      launch.Job
	Patience cluster.Patience
}

// detach hands a job to a driver on Ray's head.
func detach(cmd *cobra.Command, engine *ray.Engine, job launch.Job, patience cluster.Patience) error {
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	if _, err := launch.Preview(ctx, engine, job); err != nil { // while someone is there to be told
		return err
	}
	var input bytes.Buffer
	if err := gob.NewEncoder(&input).Encode(errand{job, patience}); err != nil {
		return err
	}
	const cleanUp = 30 * time.Second
	id, err := engine.Detach(ctx, ray.Driver{Args: []string{"drive"}, Input: input.Bytes(), Grace: job.Grace + cleanUp})
	if err != nil {
		return err
	}
	cmd.PrintErrf("follow it with 'lockstep attach %s', and end it with 'lockstep stop %[1]s'\n", id)
	_, err = fmt.Fprintln(cmd.OutOrStdout(), id)
	return err
}

// driveCommand is the detached driver.
func driveCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "drive",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: work(func(cmd *cobra.Command, _ []string) error {
			cmd.SetOut(validText{cmd.OutOrStdout()})
			cmd.SetErr(validText{cmd.ErrOrStderr()})
			var e errand
			if err := gob.NewDecoder(cmd.InOrStdin()).Decode(&e); err != nil {
				return fmt.Errorf("reading the job: %w", err)
			}
			return supervise(cmd, &ray.Engine{Folder: "."}, e.Job, e.Patience)
		}),
	}
}

// validText mends whole lines that are not UTF-8, at which Ray would stop sending a job's log.
type validText struct{ io.Writer }

func (v validText) Write(p []byte) (int, error) {
	_, err := v.Writer.Write(bytes.ToValidUTF8(p, []byte("\uFFFD")))
	return len(p), err
}

func attachCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "attach ID",
		Short: "Follow the output of a detached job",
		Long: `Print the output of a job that 'lockstep run --detach' started on the Ray cluster at RAY_ADDRESS,
from its start to its end, and exit with its status. Ctrl-C leaves the job running.`,
		Example: "  lockstep attach $(lockstep run --engine ray --detach train.py)",
		Args:    cobra.ExactArgs(1),
		RunE: work(func(cmd *cobra.Command, args []string) error {
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT)
			defer stop()
			code, err := new(ray.Engine).Follow(ctx, args[0], cmd.OutOrStdout())
			switch {
			case ctx.Err() != nil:
				return exitWith{hint.With(fmt.Errorf("left job %s running", args[0]), "'lockstep stop %s' ends it", args[0]), 128 + int(syscall.SIGINT)}
			case code != 0:
				return exitWith{fmt.Errorf("job %s exited with status %d", args[0], code), code}
			}
			return err
		}),
	}
}

func stopCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "stop ID",
		Short: "Stop a detached job",
		Long: `Stop a job that 'lockstep run --detach' started on the Ray cluster at RAY_ADDRESS, and wait for
its end. The ranks get SIGTERM, and the job's grace period to save their work.`,
		Example: "  lockstep stop lockstep-run-4fq7c2mzp5ka3hne",
		Args:    cobra.ExactArgs(1),
		RunE: work(func(cmd *cobra.Command, args []string) error {
			stopped, err := new(ray.Engine).Stop(cmd.Context(), args[0])
			if err == nil && !stopped {
				cmd.PrintErrf("warning: job %s had ended already\n", args[0])
			}
			return err
		}),
	}
}
