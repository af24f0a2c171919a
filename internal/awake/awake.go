// Package awake has timeouts that stand still while this process is suspended.
//
// The clock runs on through SIGSTOP, a frozen container and "scontrol suspend". An ordinary timeout
// would therefore expire as the job continues, although nobody had the chance to meet it.
package awake

import (
	"context"
	"time"
)

// step is the most that one suspension takes off a timer.
const step = 100 * time.Millisecond

// After returns a channel that is closed once this process has been running for d. If ctx ends
// first, the timer is released and the channel stays open.
func After(ctx context.Context, d time.Duration) <-chan struct{} {
	over := make(chan struct{})
	go func() {
		for ; d > 0; d -= step {
			select {
			case <-time.After(min(d, step)):
			case <-ctx.Done():
				return
			}
		}
		close(over)
	}()
	return over
}
