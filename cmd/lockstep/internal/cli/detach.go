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
