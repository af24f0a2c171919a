package cluster_test

import (
	"context"
	"errors"
	"iter"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/cluster"
)

// addSleeper adds a call that returns n after n seconds of the test's simulated time.
func addSleeper(t *testing.T, pool *cluster.Pool[int], w *cluster.Worker, n int) {
	pool.Add(t.Context(), w, func(ctx context.Context) (int, error) {
		select {
		case <-time.After(time.Duration(n) * time.Second):
			return n, nil
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	})
}

func wantValues(t *testing.T, results iter.Seq[cluster.Result[int]], want ...int) {
	t.Helper()
	var got []int
	for result := range results {
		got = append(got, result.Value)
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestPoolTakesWhatIsReady(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pool cluster.Pool[int]
		for _, n := range []int{4, 1, 3, 2, 9} {
			addSleeper(t, &pool, nil, n)
		}
		wantValues(t, pool.Completed(0))
		if err := pool.Wait(t.Context()); err != nil {
			t.Fatal(err)
		}
		wantValues(t, pool.Completed(0), 1)

		time.Sleep(5 * time.Second)
		wantValues(t, pool.Completed(1), 2)
		for range pool.Completed(0) {
			break // takes 3 and leaves 4
		}
		if pool.Len() != 2 {
			t.Errorf("%d calls are left", pool.Len())
		}

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		wantValues(t, pool.All(ctx), 4)
		if err := pool.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
		wantValues(t, pool.All(t.Context()), 9)
	})
}

func TestPoolChangesInsideItsLoop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pool cluster.Pool[int]
		kept, removed := new(cluster.Worker), new(cluster.Worker)
		addSleeper(t, &pool, kept, 1)
		addSleeper(t, &pool, removed, 2)
		addSleeper(t, &pool, kept, 3)
		forgotten := make(chan struct{})
		pool.Add(context.Background(), removed, func(ctx context.Context) (int, error) {
			<-ctx.Done()
			close(forgotten)
			return -1, nil
		})
		time.Sleep(4 * time.Second)

		var got []int
		for result := range pool.All(t.Context()) {
			if got = append(got, result.Value); result.Value == 1 {
				pool.Forget(removed)
				addSleeper(t, &pool, kept, 5)
			}
		}
		<-forgotten
		if !slices.Equal(got, []int{1, 3, 5}) {
			t.Errorf("got %v", got)
		}
	})
}

func TestForgettingWakesAWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pool cluster.Pool[int]
		w := new(cluster.Worker)
		addSleeper(t, &pool, w, 1000)
		start := time.Now()
		time.AfterFunc(time.Second, func() { pool.Forget(w) })
		if err := pool.Wait(t.Context()); err != nil || time.Since(start) != time.Second {
			t.Errorf("woke after %v of simulated time with %v", time.Since(start), err)
		}
	})
}
