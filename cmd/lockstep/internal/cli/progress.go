package cli

import (
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// A lateBar is a progress bar that appears only on a terminal, and only if there is a wait.
// An error in drawing it is no reason to stop working.
type lateBar struct {
	out io.Writer // nil if it is not a terminal
	due time.Time

	bar      *progressbar.ProgressBar
	activity string
	done     int64
}

func newLateBar(out io.Writer) *lateBar {
	if f, ok := out.(*os.File); !ok || !term.IsTerminal(int(f.Fd())) {
		out = nil
	}
	return &lateBar{out: out, due: time.Now().Add(300 * time.Millisecond)}
}

// show draws progress in bytes, afresh when an activity starts or starts again.
func (b *lateBar) show(activity string, done, total int64) {
	if b.out == nil {
		return
	}
	if activity != b.activity || done < b.done {
		b.erase()
		b.bar = progressbar.NewOptions64(total,
			progressbar.OptionSetWriter(b),
			progressbar.OptionSetDescription(activity),
			progressbar.OptionShowBytes(true),
			progressbar.OptionUseIECUnits(true),
			progressbar.OptionShowCount(),
			progressbar.OptionThrottle(100*time.Millisecond),
			progressbar.OptionSetSpinnerChangeInterval(0),
			progressbar.OptionClearOnFinish(),
		)
	}
	b.activity, b.done = activity, done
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
