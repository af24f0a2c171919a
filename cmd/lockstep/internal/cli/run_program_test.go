package cli

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// describeIn describes a command in a new directory, for which DIR stands. The files that hold the
// job's code contain code, and its data, outputs and node settings contain data.
func describeIn(t *testing.T, command []string, code, data string) string {
	t.Helper()
	dir := t.TempDir()
	t.Chdir(dir)
	for name, content := range map[string]string{
		"train.py": code, "pkg/__main__.py": code, "pkg/sub.py": code, "own.sh": code, "bare": code, "tool": "#!/bin/sh\n" + code,
		"go.sh":     ". node.sh\necho > out.py\nexec $PY \"$(dirname $0)/train.py\" data.json # go.sh\n",
		"module.sh": "python -m pkg.sub || bash module.sh\n",
		"data.json": data, "log": data, "node.sh": data, "out.py": data,
	} {
		if err := os.MkdirAll(filepath.Dir(name), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	var words []string
	for _, word := range command {
		words = append(words, strings.ReplaceAll(word, "DIR", dir))
	}
	return describeProgram(t.Context(), words)
}

func TestAProgramIsKnownByItsCodeAlone(t *testing.T) {
	for _, command := range [][]string{
		{"python", "DIR/train.py"}, {"python", "bare"}, {"python", "pkg"},
		{"python", "-m", "train"}, {"python", "-m", "pkg"}, {"python3", "-X", "dev", "-umpkg.sub"},
		{"DIR/venv/bin/python", "-u", "DIR/train.py"}, {"env", "A=1", "python", "-m", "train"},
		{"bash", "own.sh"}, {"bash", "-eo", "pipefail", "DIR/go.sh"}, {"sh", "module.sh"}, {"bash", "-c", "true; python train.py"},
		{"DIR/tool"}, {"./bare"}, {"profiler", "--script=DIR/train.py"},
	} {
		command = append(command, "--data", "data.json", "log")
		program := describeIn(t, command, "1", "a")
		if program != describeIn(t, command, "1", "b") {
			t.Errorf("%q: another directory with other data is another program", command)
		}
		if program == describeIn(t, command, "2", "a") {
			t.Errorf("%q: other code is the same program", command)
		}
	}
}

func TestAnInstalledModuleIsFound(t *testing.T) {
	python, err := exec.LookPath("python3")
	if err != nil {
		t.Skip("needs Python")
	}
	for name, want := range map[string]string{"json.tool": "/json/tool.py", "unittest": "/unittest/__main__.py"} {
		if got := findInstalledModule(t.Context(), python, name); !strings.HasSuffix(got, want) {
			t.Errorf("%s: got %q", name, got)
		}
	}
}
