package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/lockstep/lockstep/"

// layers lists the packages from the top down. Each may import only those after it.
var layers = []string{
	"cmd/lockstep",
	"examples",
	"internal/cli",
	"internal/report",
	"internal/planfile",
	"launch",
	"internal/label",
	"cluster/local",
	"cluster/ray",
	"cluster/slurm",
	"cluster/internal",
	"cluster",
	"internal/agent",
	"internal/mirror",
	"lengths",
	"internal/checkpoint",
	"reshard",
	"offload",
	"collective",
	"chunk",
	"pack",
	"internal/jsonfile",
	"internal/safetensors",
	"internal/parallel",
	"internal/ints",
	"internal/hint",
}

// pure planners touch no file, clock or log.
var (
	pure   = []string{"pack", "collective", "reshard", "offload"}
	impure = []string{"os", "io", "log", "log/slog", "math/rand", "math/rand/v2"}
)

// A planner may import package time for its Duration.
func TestPlannersReadNoClock(t *testing.T) {
	clock := regexp.MustCompile(`\btime\.(Now|Since|Until|Sleep|After|Tick|New)`)
	for _, name := range pure {
		paths, _ := filepath.Glob(filepath.Join("..", "..", name, "*.go"))
		if len(paths) == 0 {
			t.Errorf("%s has no files", name)
		}
		for _, path := range paths {
			if source, err := os.ReadFile(path); err != nil || clock.Match(source) && !strings.HasSuffix(path, "_test.go") {
				t.Errorf("%s uses %s: %v", path, clock.Find(source), err)
			}
		}
	}
}

func TestImportsPointDown(t *testing.T) {
	out, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	layerOf := func(name string) int {
		return slices.IndexFunc(layers, func(l string) bool { return name == l || strings.HasPrefix(name, l+"/") })
	}
	for line := range strings.Lines(string(out)) {
		fields := strings.Fields(line)
		name := strings.TrimPrefix(fields[0], module)
		if layerOf(name) < 0 {
			t.Errorf("%s has no place in the layers", name)
		}
		for _, path := range fields[1:] {
			imported, ours := strings.CutPrefix(path, module)
			columnar := strings.Contains(path, "parquet-go") || strings.Contains(path, "arrow-go")
			if ours && layerOf(imported) < layerOf(name) ||
				slices.Contains(pure, name) && slices.Contains(impure, path) ||
				columnar && layerOf(name) != layerOf("lengths") {
				t.Errorf("%s must not import %s", name, imported)
			}
		}
	}
}
