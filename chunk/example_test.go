package chunk_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/lockstep/lockstep/chunk"
)

func ExampleCache() {
	file := strings.NewReader("first...second..third...")
	tensors := []chunk.Tensor{{Name: "a", Size: 5}, {Name: "b", Offset: 8, Size: 6}, {Name: "c", Offset: 16, Size: 5}}
	trace := [][]chunk.ID{{0}, {1}, {2}}

	pool, err := chunk.NewPool(2, 8)
	if err != nil {
		log.Fatal(err)
	}
	cache, err := chunk.NewCache(file, chunk.Group(tensors, pool.BlockSize()), pool, chunk.NewLoopScheduler(trace))
	if err != nil {
		log.Fatal(err)
	}

	for step, ids := range trace {
		lease, err := cache.Acquire(context.Background(), ids[0])
		if err != nil {
			log.Fatal(err)
		}
		_ = cache.Step()                                  // a loop has no end
		_ = cache.Prefetch(trace[(step+1)%len(trace)][0]) // if it fails, Acquire reads the chunk
		data, _ := lease.Tensor(tensors[step].Name)
		fmt.Printf("%s\n", data)
		lease.Release()
	}
	cache.Close()
	// Output:
	// first
	// second
	// third
}
