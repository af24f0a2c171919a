package suspendaware

import (
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"
)

func TestAConnectionLastsUntilItsOtherEndFallsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		go func() {
			for range 5 {
				time.Sleep(25 * time.Second)
				_, _ = theirs.Write([]byte("."))
			}
		}()
		if got, err := io.ReadAll(WithIdleTimeout(ours, 30*time.Second)); string(got) != "....." || !errors.Is(err, ErrIdleTimeout) {
			t.Errorf("got %q and %v", got, err)
		}
	})
}
