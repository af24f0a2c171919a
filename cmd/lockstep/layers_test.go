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

// allowed lists, for each top-level directory, the others that it may import. The compiler sees to it
// that a directory's own internal packages stay its own.
var allowed = map[string][]string{
	"cmd":        {"launch", "cluster", "lengths", "pack", "reshard", "offload", "collective", "internal"},
	"examples":   {"cluster"},
	"launch":     {"cluster", "internal"},
	"cluster":    {"internal"},
	"lengths":    {"internal"},
	"pack":       {"internal"},
	"reshard":    {"collective", "internal"},
	"offload":    {"chunk", "internal"},
	"collective": {"internal"},
	"chunk":      {"internal"},
	"internal":   {},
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
	for line := range strings.Lines(string(out)) {
		fields := strings.Fields(line)
		name := strings.TrimPrefix(fields[0], module)
		directory, _, _ := strings.Cut(name, "/")
		below, listed := allowed[directory]
		if !listed {
			t.Errorf("%s has no place in the layers", name)
		}
		for _, path := range fields[1:] {
			imported, ours := strings.CutPrefix(path, module)
			other, _, _ := strings.Cut(imported, "/")
			columnar := strings.Contains(path, "parquet-go") || strings.Contains(path, "arrow-go")
			if ours && other != directory && !slices.Contains(below, other) ||
				slices.Contains(pure, directory) && slices.Contains(impure, path) ||
				columnar && directory != "lengths" {
				t.Errorf("%s must not import %s", name, imported)
			}
		}
	}
}
