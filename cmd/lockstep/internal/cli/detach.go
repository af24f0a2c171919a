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
	"github.com/lockstep/lockstep/launch"
)

// A detachedJob is what a detached driver is to do. Only the build that wrote it reads it.
type detachedJob struct {
	Engine   string
	Job      launch.Job
	Patience cluster.Patience
	Outputs  runOutputs
}

// detach hands a job to a driver on the cluster.
func detach(cmd *cobra.Command, engine cluster.Engine, d detachedJob) error {
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	if _, err := launch.Preview(ctx, engine, d.Job); err != nil { // while someone is there to be told
		return err
	}
	var input bytes.Buffer
	if err := gob.NewEncoder(&input).Encode(d); err != nil {
		return err
	}
	const cleanUp = 30 * time.Second
	id, err := engine.(cluster.Detacher).Detach(ctx, cluster.Driver{Args: []string{"drive"}, Input: input.Bytes(), Grace: d.Job.Grace + cleanUp})
	if err != nil {
		return err
	}
	tell(cmd, "follow it with 'lockstep attach %s', and end it with 'lockstep stop %s'", id, id)
	_, err = fmt.Fprintln(cmd.OutOrStdout(), id)
	return err
}

// detacher returns the engine that attach and stop speak to.
func detacher() cluster.Detacher {
	kind, _ := findEngine(engineKind.detaches)
	return kind.build(engineFlags{}).(cluster.Detacher)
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
			var d detachedJob
			if err := gob.NewDecoder(cmd.InOrStdin()).Decode(&d); err != nil {
				return fmt.Errorf("reading the job: %w", err)
			}
			flags := engineFlags{name: d.Engine, directory: "."}
			return supervise(cmd, flags.engine(), d.Job, launch.Options{Patience: d.Patience}, d.Outputs)
		}),
	}
}

// validText mends whole lines that are not UTF-8, at which Ray would stop sending a job's log.
type validText struct{ io.Writer }

func (v validText) Write(p []byte) (int, error) {
	_, err := v.Writer.Write(bytes.ToValidUTF8(p, []byte("\uFFFD")))
	return len(p), err
}
