package cli

import (
	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/lengths"
)

// dataFlags are the flags of every command that reads a dataset.
type dataFlags struct{ lengths.Options }

func (d *dataFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&d.Column, "column", "",
		"`name` of the column of token ids or lengths; a+b adds two (default input_ids, length or the like)")
	cmd.Flags().StringVar(&d.Split, "split", "", "`name` of the split to read from a directory (default train)")
}

// read reads the dataset, showing progress and warnings on standard error.
func (d *dataFlags) read(cmd *cobra.Command, paths []string) (*lengths.Table, error) {
	opts := d.Options
	opts.Stdin = cmd.InOrStdin()
	bar := newLateBar(cmd.ErrOrStderr())
	opts.Progress = func(done, total int64) { bar.show("reading", done, total) }
	table, err := lengths.Read(cmd.Context(), paths, opts)
	bar.erase()
	if err != nil {
		return nil, err
	}
	for _, warning := range table.Warnings {
		warn(cmd, "%s", warning)
	}
	return table, nil
}
