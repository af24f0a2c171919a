package cli

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

var (
	pythonName = regexp.MustCompile(`(^|/)python[\d.]*$`)
	shellName  = regexp.MustCompile(`(^|/)(ba|da|k|z)?sh$`)
	scriptName = regexp.MustCompile(`\.(py|pyc|pyz|sh|bash|zsh|pl|rb|lua|jl|js|R)$`)
	// shellScript matches a script's name followed by a newline and the script's content.
	shellScript = regexp.MustCompile(`^.*(\.(ba|z)?sh\n|\n#!.*\b(ba|da|k|z)?sh\b)`)
	// moduleOption matches Python's -m, which may follow other switches and be joined to the module.
	moduleOption = regexp.MustCompile(`^-[bBdEiIOPqsSuv]*m(.*)$`)
	// textOption matches the -c of Python and of shells.
	textOption = regexp.MustCompile(`^-[a-zA-Z]*c$`)
	// valueOption matches an interpreter's options whose value is the next word.
	valueOption = regexp.MustCompile(`^-([XW]|[a-z]*o)$`)
	// shellBreak matches what ends a simple command: a separator, a comment or a redirection.
	shellBreak = regexp.MustCompile(`(?m)[\n;&|]|(^|\s)#.*|>+\s*[^\s;&|]*`)
)

// describeProgram returns what the launchers of a job without --rdzv-id must agree on: their Slurm job
// and their command. A script stands in the command by its content, because nodes may keep one script
// at different paths, and different jobs often keep theirs at the same path. Other files count by
// name alone, because data and outputs may differ between the nodes of one job.
func describeProgram(ctx context.Context, command []string) string {
	reader := scriptReader{seen: map[string]bool{}}
	words := slices.Clone(command)
	for i, word := range command {
		option, path := "", word
		if name, value, joined := strings.Cut(word, "="); joined && strings.HasPrefix(word, "-") {
			option, path = name+"=", value
		}
		isOwnProgram := i == 0 && strings.Contains(word, "/") && !filepath.IsAbs(word)
		switch {
		case words[i] != word: // an interpreter's operand, which is described already
		case pythonName.MatchString(word) || shellName.MatchString(word):
			words[i] = filepath.Base(word)
			if at, text := reader.operand(ctx, command[i:], i == 0); text != "" {
				words[i+at] = text
			}
		case isOwnProgram || isScript(path):
			words[i] = option + cmp.Or(reader.digest(path, false), path)
		}
	}
	return fmt.Sprintf("%q %q", os.Getenv("SLURM_JOB_ID"), words)
}

// A scriptReader describes scripts by their content.
type scriptReader struct {
	seen map[string]bool // shell scripts, which may name themselves or each other
}

// operand finds the word that tells the interpreter command[0] what to run. It returns that word's
// index and description, which is empty if there is nothing to read.
func (r scriptReader) operand(ctx context.Context, command []string, isProgram bool) (int, string) {
	isShell := shellName.MatchString(command[0])
	for i := 1; i < len(command); i++ {
		word, hasNext := command[i], i+1 < len(command)
		switch module := moduleOption.FindStringSubmatch(word); {
		case module != nil && !isShell:
			name, python := module[1], command[0]
			if name == "" && hasNext {
				i, name = i+1, command[i+1]
			}
			if isProgram && python == "python" {
				python = findPython(true)
			}
			path := findLocalModule(name)
			if path == "" {
				path = findInstalledModule(ctx, python, name)
			}
			return i, command[i] + " " + r.digest(path, false)
		case textOption.MatchString(word) && hasNext:
			if !isShell {
				return 0, ""
			}
			return i + 1, command[i+1] + r.startedBy(command[i+1], ".")
		case valueOption.MatchString(word):
			i++
		case !strings.HasPrefix(word, "-"):
			return i, cmp.Or(r.digest(word, isShell), r.digest(filepath.Join(word, "__main__.py"), false))
		}
	}
	return 0, ""
}

// digest returns the hash of a file, followed for a shell script by those of the scripts that it
// starts. It returns "" for a file that cannot be read, which the ranks will report.
func (r scriptReader) digest(path string, isShell bool) string {
	if !isRegular(path) {
		return ""
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return ""
	}
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256(content))
	firstLine, _, _ := strings.Cut(string(content), "\n")
	if absolute, _ := filepath.Abs(path); !r.seen[absolute] && (isShell || shellScript.MatchString(path+"\n"+firstLine)) {
		r.seen[absolute] = true
		digest += r.startedBy(string(content), filepath.Dir(path))
	}
	return digest
}

// startedBy describes the first script or module that each command of a shell's text names. A wrapper
// is often the same for many jobs. Files that are sourced are left out, since they set up one node.
func (r scriptReader) startedBy(text, directory string) (digests string) {
	text = strings.NewReplacer("\\\n", " ", `"`, "", "'", "").Replace(text)
	for _, command := range shellBreak.Split(text, -1) {
		words := strings.Fields(command)
		for i, word := range words {
			if word == "source" || word == "." {
				break
			}
			paths := []string{word, filepath.Join(directory, filepath.Base(word))} // as for $DIR/train.py
			if i > 0 && moduleOption.MatchString(words[i-1]) {
				paths = append(paths, findLocalModule(word))
			}
			if at := slices.IndexFunc(paths, isScript); at >= 0 {
				digests += " " + r.digest(paths[at], false)
				break
			}
		}
	}
	return digests
}

func isRegular(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// isScript reports whether a file has a script's extension, or has no extension and begins with #!.
func isScript(path string) bool {
	if !isRegular(path) {
		return false
	} else if filepath.Ext(path) != "" {
		return scriptName.MatchString(path)
	}
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	var start [2]byte
	_, err = io.ReadFull(file, start[:])
	return err == nil && string(start[:]) == "#!"
}

// findLocalModule returns the file that python -m runs from the working directory or PYTHONPATH, or "".
func findLocalModule(name string) string {
	for _, root := range append([]string{"."}, filepath.SplitList(os.Getenv("PYTHONPATH"))...) {
		base := filepath.Join(root, strings.ReplaceAll(name, ".", "/"))
		for _, path := range []string{filepath.Join(base, "__main__.py"), base + ".py"} {
			if isRegular(path) {
				return path
			}
		}
	}
	return ""
}

// printModuleFile asks the import system's finders directly, because importlib.util.find_spec would
// run the code of the module's packages.
const printModuleFile = `
import sys
name, path = "", None
for part in sys.argv[1].split(".") + ["__main__"]:
    name += "." + part if name else part
    spec = next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)))
    if spec.submodule_search_locations is None:
        break
    path = list(spec.submodule_search_locations)
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = path
print("\n" + spec.origin, end="")
`

// findInstalledModule returns the file that an interpreter runs for -m, or "".
func findInstalledModule(ctx context.Context, python, name string) string {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, python, "-c", printModuleFile, name).Output()
	if err != nil {
		return ""
	}
	return string(output[strings.LastIndex(string(output), "\n")+1:])
}
