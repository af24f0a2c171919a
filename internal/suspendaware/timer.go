// Package suspendaware has timeouts that do not count the time for which this process is suspended.
//
// The system's clock keeps running through SIGSTOP, a frozen container and "scontrol suspend". An
// ordinary timeout would therefore expire the moment that the job is resumed, although no process
// had the chance to meet it.
package suspendaware

import (
	"context"
	"time"
)

// sleepStep is the length of the short sleeps that a timer is made of. A suspension of any length
// falls into one sleep, so it shortens the timer by at most this much.
const sleepStep = 100 * time.Millisecond

// After returns a channel that is closed once this process has been running for d. If ctx ends
// first, the timer is released and the channel stays open.
func After(ctx context.Context, d time.Duration) <-chan struct{} {
	expired := make(chan struct{})
	go func() {
		for ; d > 0; d -= sleepStep {
			select {
			case <-time.After(min(d, sleepStep)):
			case <-ctx.Done():
				return
			}
		}
		close(expired)
	}()
	return expired
}
