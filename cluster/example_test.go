package cluster_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/local"
)

func TestMain(m *testing.M) {
	cluster.Init()
	os.Exit(m.Run())
}

var shout = cluster.Register("shout", func(_ context.Context, text string) (string, error) {
	return strings.ToUpper(text), nil
})

func Example() {
	ctx := context.Background() // in a main function, after cluster.Init()
	job, err := cluster.Start(ctx, &local.Engine{}, cluster.Request{
		Roles: []cluster.Role{
			{Name: "trainer", Count: 2, Resources: cluster.Resources{CPUs: 0.25}},
			{Name: "rollout", Count: 1, Resources: cluster.Resources{CPUs: 0.5}},
		},
		Placement: cluster.Together,
	})
	if err != nil {
		log.Fatal(err)
	}
	defer job.Close()

	for _, w := range job.Workers {
		role, err := shout.Call(ctx, w, w.Role)
		if err == nil {
			err = w.Run(ctx, cluster.Command{Args: []string{"echo", role, fmt.Sprint(w.Index)}, Stdout: os.Stdout})
		}
		if err != nil {
			log.Print(err)
		}
	}
	// Output:
	// TRAINER 0
	// TRAINER 1
	// ROLLOUT 0
}

func TestTheWorkersExampleRunsFromAnotherModule(t *testing.T) {
	root, err := filepath.Abs("..")
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("../examples/workers")); err != nil {
		t.Fatal(err)
	}
	var out []byte
	for _, args := range [][]string{{"mod", "init", "example.com/user"}, {"work", "init", ".", root}, {"run", "."}} {
		cmd := exec.Command("go", args...)
		cmd.Dir = dir
		if out, err = cmd.CombinedOutput(); err != nil {
			t.Fatalf("go %v: %v\n%s", args, err, out)
		}
	}
	if string(out) != "9592 primes below 100000\n" {
		t.Errorf("got %s", out)
	}
}
