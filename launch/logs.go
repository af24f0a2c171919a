package launch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
)

// makeLogDirectory makes a new directory in dir for this run, which even a run with the same id does not
// share. It returns "" if dir is "".
func makeLogDirectory(dir, id string) (directory string, err error) {
	if dir == "" {
		return "", nil
	}
	if dir, err = filepath.Abs(dir); err == nil {
		err = os.MkdirAll(dir, 0o777)
	}
	for run := 0; err == nil; run++ {
		directory = filepath.Join(dir, fmt.Sprintf("%s_%d", fileName(id), run))
		if err = os.Mkdir(directory, 0o777); err == nil {
			return directory, nil
		} else if errors.Is(err, fs.ErrExist) {
			err = nil
		}
	}
	return "", hint.With(fmt.Errorf("cannot keep logs: %w", err), "give {LogDir} a directory that you can write to")
}

// rankLogDirectory returns the directory of one rank's logs. The layout is torchrun's.
func rankLogDirectory(logDir string, w *world, r *rank) string {
	return filepath.Join(logDir, fmt.Sprintf("attempt_%d", w.attempt), strconv.Itoa(r.globalRank))
}

func fileName(text string) string { return strings.ReplaceAll(text, "/", "_") }

// A logFile never returns an error, because a full disk must not end training. After its first failure,
// it prints a warning and discards all further output.
type logFile struct {
	file    *os.File
	console *label.Console
	broken  bool
}

func openLog(directory, name string, console *label.Console) *logFile {
	log := &logFile{console: console}
	err := os.MkdirAll(directory, 0o777)
	if err == nil {
		log.file, err = os.Create(filepath.Join(directory, name))
	}
	log.warnOnce(err)
	return log
}

func (l *logFile) warnOnce(err error) {
	if err != nil && !l.broken {
		l.broken = true
		l.console.Printf("warning: a log is incomplete: %v", err)
	}
}

func (l *logFile) Write(p []byte) (int, error) {
	if !l.broken {
		_, err := l.file.Write(p)
		l.warnOnce(err)
	}
	return len(p), nil
}

func (l *logFile) Close() error {
	l.warnOnce(l.file.Close())
	return nil
}
