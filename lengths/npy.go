package lengths

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

const npyMagic = "\x93NUMPY"

// readNpy reads a one-dimensional NumPy array. The file is the magic, a version, the size
// of the header, the header and the numbers.
func readNpy(f *file, in *input) error {
	if err := f.bare(); err != nil {
		return err
	}
	if len(in.head) < 12 {
		return errCut
	}
	var start, end int
	switch version := in.head[6]; version {
	case 1:
		start, end = 10, 10+int(binary.LittleEndian.Uint16(in.head[8:]))
	case 2, 3:
		start, end = 12, 12+int(binary.LittleEndian.Uint32(in.head[8:]))
	default:
		return damaged(".npy version %d is not known", version)
	}
	if end > len(in.head) {
		return errCut
	}
	d, rows, err := parseNpyHeader(string(in.head[start:end]))
	if err != nil {
		return err
	}
	in.skip(end)
	if err := readPacked(f, in, int64(end), rows, d); err != nil {
		return err
	}

	more := in.size > int64(end+rows*d.size)
	if in.disk == nil {
		_, err := in.stream.ReadByte()
		if more = err == nil; !more && !errors.Is(err, io.EOF) {
			return readFailure(err)
		}
	}
	if more {
		return hint.With(fmt.Errorf("the file goes on after its %d numbers", rows), "save one array a file")
	}
	return nil
}

// parseNpyHeader reads {'descr': '<i4', 'fortran_order': False, 'shape': (200,), }.
func parseNpyHeader(header string) (dtype, int, error) {
	const fix = "save one length a row, as in numpy.save(path, numpy.array([len(ids) for ids in rows]))"
	descr := regexp.MustCompile(`['"]descr['"]\s*:\s*(?:['"]([^'"]*)|\[)`).FindStringSubmatch(header)
	shape := regexp.MustCompile(`['"]shape['"]\s*:\s*\(([\d\s,L]*)\)`).FindStringSubmatch(header)
	if descr == nil || shape == nil {
		return dtype{}, 0, damaged("its .npy header is %s", excerpt([]byte(header)))
	}

	var d dtype
	switch name := strings.TrimLeft(descr[1], "<>|="); name {
	case "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8":
		d = dtype{name[0], int(name[1] - '0'), descr[1][0] == '>'}
	case "O":
		return d, 0, hint.With(errors.New("the array holds pickled Python objects"), fix)
	case "":
		return d, 0, hint.With(errors.New("the array holds records"), fix)
	default:
		return d, 0, hint.With(fmt.Errorf("the array's dtype %q cannot hold lengths", descr[1]), fix)
	}

	dims := strings.FieldsFunc(shape[1], func(r rune) bool { return !isDigit(byte(r)) })
	if len(dims) != 1 {
		return d, 0, hint.With(fmt.Errorf("the array has shape (%s), and lengths have one dimension", shape[1]),
			"%s; for padded tokens, save attention_mask.sum(axis=1)", fix)
	}
	rows, err := strconv.Atoi(dims[0])
	if err != nil || rows > maxRows {
		return d, 0, errTooManyRows
	}
	return d, rows, nil
}
