// Workers counts primes on three workers, giving each its next range as soon as it is free.
// To run it on a cluster, use &ray.Engine{} or &slurm.Engine{} as the engine.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/big"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/local"
)

const limit, stride = 100_000, 10_000

var countPrimes = cluster.Register("countPrimes", func(_ context.Context, from int64) (count int, _ error) {
	for n := from; n < from+stride; n++ {
		if big.NewInt(n).ProbablyPrime(0) {
			count++
		}
	}
	return count, nil
})

func main() {
	cluster.Init()
	if err := run(context.Background(), &local.Engine{}); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, engine cluster.Engine) (err error) {
	job, err := cluster.Start(ctx, engine, cluster.Request{
		Roles:     []cluster.Role{{Name: "counter", Count: 3, Resources: cluster.Resources{CPUs: 0.25}}},
		Placement: cluster.Spread,
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, job.Close()) }()

	var pool cluster.Pool[int]
	next, total := int64(0), 0
	feed := func(w *cluster.Worker) {
		if from := next; from < limit {
			next += stride
			pool.Add(ctx, w, func(ctx context.Context) (int, error) { return countPrimes.Call(ctx, w, from) })
		}
	}
	for _, w := range job.Workers {
		feed(w)
	}
	for result := range pool.All(ctx) {
		if result.Err != nil {
			return result.Err
		}
		total += result.Value
		feed(result.Worker)
	}
	fmt.Println(total, "primes below", limit)
	return ctx.Err()
}
