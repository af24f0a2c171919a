package cli

import (
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/lockstep/lockstep/lengths"
)

// dataFlags are the flags of every command that reads a data set.
type dataFlags struct{ lengths.Options }

func (d *dataFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&d.Column, "column", "",
		"`name` of the column of token ids or lengths; a+b adds two (default input_ids, length or the like)")
	cmd.Flags().StringVar(&d.Split, "split", "", "`name` of the split to read from a folder (default train)")
}

// read reads the data set, showing progress and warnings on standard error.
func (d *dataFlags) read(cmd *cobra.Command, paths []string) (*lengths.Table, error) {
	opts := d.Options
	opts.Stdin = cmd.InOrStdin()
	bar := lateBar{out: cmd.ErrOrStderr(), due: time.Now().Add(300 * time.Millisecond)}
	if f, ok := bar.out.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		opts.Progress = bar.show
	}
	table, err := lengths.Read(cmd.Context(), paths, opts)
	bar.erase()
	if err != nil {
		return nil, err
	}
	for _, warning := range table.Warnings {
		cmd.PrintErrln("warning:", warning)
	}
	return table, nil
}

// A lateBar is a progress bar that appears only if there is a wait. An error in drawing it
// is no reason to stop reading.
type lateBar struct {
	out io.Writer
	due time.Time
	bar *progressbar.ProgressBar
}

func (b *lateBar) show(done, total int64) {
	if b.bar == nil {
		b.bar = progressbar.NewOptions64(total,
			progressbar.OptionSetWriter(b),
			progressbar.OptionSetDescription("reading"),
			progressbar.OptionShowBytes(true),
			progressbar.OptionShowCount(),
			progressbar.OptionThrottle(100*time.Millisecond),
			progressbar.OptionSetSpinnerChangeInterval(0),
			progressbar.OptionClearOnFinish(),
		)
	}
	_ = b.bar.Set64(done)
}

// Write drops the frames that are drawn before the bar is due.
func (b *lateBar) Write(frame []byte) (int, error) {
	if time.Now().Before(b.due) {
		return len(frame), nil
	}
	return b.out.Write(frame)
}

func (b *lateBar) erase() {
	if b.bar != nil {
		_ = b.bar.Clear()
	}
}
