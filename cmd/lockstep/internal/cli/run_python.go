package cli

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// findPython chooses the ranks' interpreter. As with torchrun, that is PYTHON_EXEC, or else the
// one of the environment that this command is installed in. Failing that it is the active one.
// Nodes that do not share this machine's files have only their own PATH to go by.
func findPython(sameFiles bool) string {
	if chosen := os.Getenv("PYTHON_EXEC"); chosen != "" {
		return chosen
	} else if !sameFiles {
		return "python3"
	}
	var candidates []string
	self := os.Args[0] // not os.Executable, which would follow pipx's link
	if !strings.Contains(self, "/") {
		self, _ = exec.LookPath(self)
	}
	if self != "" {
		prefix := filepath.Join(filepath.Dir(self), "..")
		for _, mark := range []string{"pyvenv.cfg", "conda-meta"} {
			if _, err := os.Stat(filepath.Join(prefix, mark)); err == nil {
				candidates = append(candidates, filepath.Join(prefix, "bin", "python"))
			}
		}
	}
	if active := os.Getenv("VIRTUAL_ENV"); active != "" {
		candidates = append(candidates, filepath.Join(active, "bin", "python"))
	}
	for _, candidate := range append(candidates, "python3", "python") {
		if path, err := exec.LookPath(candidate); err == nil {
			if path, err = filepath.Abs(path); err == nil {
				return path
			}
		}
	}
	return "python3"
}
