package waiting

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// A stack is a Python stack, with the innermost frame first.
type stack []frame

type frame struct {
	File, Function string
	Line           int
}

// libraryPath matches the path of a file that is not the user's code.
var libraryPath = regexp.MustCompile(`^<|/(site|dist)-packages/|/lib(64)?/python3[\d.]+t?/|/lockstep/_`)

// location returns "file:line". The user's file is given relative to the working directory if it is inside
// that directory, and a library's file relative to the directory in which libraries are installed.
func (f frame) location(workingDirectory string) string {
	if inside, err := filepath.Rel(workingDirectory, f.File); err == nil && filepath.IsLocal(inside) && !libraryPath.MatchString(f.File) {
		f.File = inside
	} else if matches := libraryPath.FindAllStringIndex(f.File, -1); matches != nil {
		if end := matches[len(matches)-1][1]; f.File[end-1] == '/' {
			f.File = f.File[end:]
		}
	}
	return fmt.Sprintf("%s:%d", strings.TrimPrefix(f.File, "site-packages/"), f.Line)
}

// innermostUserFrame returns the index of the innermost frame of the user's code, or -1 if there is none.
func (s stack) innermostUserFrame() int {
	for i, f := range s {
		if !libraryPath.MatchString(f.File) {
			return i
		}
	}
	return -1
}

// where returns the location of the innermost frame of the user's code, or "" if there is none.
func (s stack) where(workingDirectory string) string {
	if i := s.innermostUserFrame(); i >= 0 {
		return s[i].location(workingDirectory)
	}
	return ""
}

var dumpedFrame = regexp.MustCompile(`(?m)^  File "(.*)", line (\d{1,9}) in (.*)$`)

// parseStackDump reads the last of the stacks that Python's faulthandler has written.
func parseStackDump(text string) (s stack) {
	text = text[max(0, strings.LastIndex(text, "(most recent call first)")):]
	for _, match := range dumpedFrame.FindAllStringSubmatch(text, -1) {
		line, _ := strconv.Atoi(match[2])
		s = append(s, frame{File: match[1], Function: match[3], Line: line})
	}
	return s
}
