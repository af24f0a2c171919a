package ray

import (
	"context"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster"
)

var (
	swallow = cluster.Register("ray.swallow", func(_ context.Context, data []byte) (int, error) { return len(data), nil })
	produce = cluster.Register("ray.produce", func(_ context.Context, n int) ([]byte, error) { return make([]byte, n), nil })
)

// BenchmarkEngine measures the tunnel when it runs outside the cluster.
func BenchmarkEngine(b *testing.B) {
	ctx, _ := needCluster(b)
	start := func(b *testing.B) *cluster.Job {
		job, err := cluster.StartOnNodes(ctx, &Engine{}, cluster.Selection{})
		must(b, err)
		return job
	}
	job := start(b)
	w := job.Workers[len(job.Workers)-1]
	const size = 16 << 20
	data := make([]byte, size)
	for _, c := range []struct {
		name  string
		bytes int64
		call  func() (any, error)
	}{
		{"RoundTrip", 0, func() (any, error) { return swallow.Call(ctx, w, nil) }},
		{"Up", size, func() (any, error) { return swallow.Call(ctx, w, data) }},
		{"Down", size, func() (any, error) { return produce.Call(ctx, w, size) }},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.SetBytes(c.bytes)
			for b.Loop() {
				_, err := c.call()
				must(b, err)
			}
		})
	}
	must(b, job.Close())
	b.Run("Start", func(b *testing.B) {
		var closing time.Duration
		for b.Loop() {
			job := start(b)
			b.StopTimer()
			began := time.Now()
			must(b, job.Close())
			closing += time.Since(began)
			b.StartTimer()
		}
		b.ReportMetric(closing.Seconds()/float64(b.N), "s/close")
	})
}
