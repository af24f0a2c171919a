// Package npy reads NumPy arrays.
package npy

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/packed"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// Magic starts a file.
const Magic = "\x93NUMPY"

// Read reads a one-dimensional NumPy array. The file is the magic, a version, the size
// of the header, the header and the numbers.
func Read(f *rows.File, in *source.Input) error {
	if err := f.Bare(); err != nil {
		return err
	}
	if len(in.Head) < 12 {
		return fault.ErrCut
	}
	var start, end int
	switch version := in.Head[6]; version {
	case 1:
		start, end = 10, 10+int(binary.LittleEndian.Uint16(in.Head[8:]))
	case 2, 3:
		start, end = 12, 12+int(binary.LittleEndian.Uint32(in.Head[8:]))
	default:
		return fault.Damaged(".npy version %d is not known", version)
	}
	if end > len(in.Head) {
		return fault.ErrCut
	}
	d, count, err := parseHeader(string(in.Head[start:end]))
	if err != nil {
		return err
	}
	in.Skip(end)
	f.Warnings = doubts(in.Head, d)
	if err := packed.Read(f, in, int64(end), count, d); err != nil {
		return err
	}

	more := in.Size > int64(end+count*d.Size)
	if in.Disk == nil {
		_, err := in.Stream.ReadByte()
		if more = err == nil; !more && !errors.Is(err, io.EOF) {
			return fault.OfRead(err)
		}
	}
	if more {
		return hint.With(fmt.Errorf("the file goes on after its %d numbers", count), "save one array a file")
	}
	return nil
}

// parseHeader reads {'descr': '<i4', 'fortran_order': False, 'shape': (200,), }.
func parseHeader(header string) (packed.Dtype, int, error) {
	const fix = "save one length a row, as in numpy.save(path, numpy.array([len(ids) for ids in rows]))"
	descr := regexp.MustCompile(`['"]descr['"]\s*:\s*(?:['"]([^'"]*)|\[)`).FindStringSubmatch(header)
	shape := regexp.MustCompile(`['"]shape['"]\s*:\s*\(([\d\s,L]*)\)`).FindStringSubmatch(header)
	if descr == nil || shape == nil {
		return packed.Dtype{}, 0, fault.Damaged("its .npy header is %s", fault.Excerpt([]byte(header)))
	}

	var d packed.Dtype
	switch name := strings.TrimLeft(descr[1], "<>|="); name {
	case "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8":
		d = packed.Dtype{Kind: name[0], Size: int(name[1] - '0'), BigEndian: descr[1][0] == '>'}
	case "O":
		return d, 0, hint.With(errors.New("the array holds pickled Python objects"), fix)
	case "":
		return d, 0, hint.With(errors.New("the array holds records"), fix)
	default:
		return d, 0, hint.With(fmt.Errorf("the array's dtype %q cannot hold lengths", descr[1]), fix)
	}

	dims := strings.FieldsFunc(shape[1], func(r rune) bool { return !column.IsDigit(byte(r)) })
	if len(dims) != 1 {
		return d, 0, hint.With(fmt.Errorf("the array has shape (%s), and lengths have one dimension", shape[1]),
			"%s; for padded tokens, save attention_mask.sum(axis=1)", fix)
	}
	count, err := strconv.Atoi(dims[0])
	if err != nil || count > fault.MaxRows {
		return d, 0, fault.ErrTooManyRows
	}
	return d, count, nil
}
