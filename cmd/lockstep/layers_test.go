package main

import (
	"os/exec"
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
	"internal/hint",
}

// pure planners touch no file, clock or log. Package offload may name a time.Duration.
var (
	pure   = []string{"pack", "collective", "reshard", "offload"}
	impure = []string{"os", "io", "time", "log", "log/slog", "math/rand", "math/rand/v2"}
)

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
				slices.Contains(pure, name) && slices.Contains(impure, path) && (name != "offload" || path != "time") ||
				columnar && layerOf(name) != layerOf("lengths") {
				t.Errorf("%s must not import %s", name, imported)
			}
		}
	}
}
