// Lockstep plans distributed training so that no rank waits for another.
package main

import (
	"os"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/cli"
)

func main() {
	os.Exit(cli.Main())
}
