package lengths

import "bytes"

// readPlain reads one length a line.
func readPlain(f *file, in *input) error {
	if len(in.head) > 0 {
		if err := f.bare(); err != nil {
			return err
		}
	}
	f.lined = true
	for p, err := range pieces(in.stream, wholeLines) {
		if err == nil {
			err = f.spawn(func(b *block) error {
				return eachLine(p, b, func(line []byte) error {
					if isComment(line) {
						return nil
					}
					length, err := parseCell(line)
					b.lengths = append(b.lengths, length)
					return err
				})
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// isComment recognises the header lines of numpy.savetxt.
func isComment(line []byte) bool { return bytes.HasPrefix(line, []byte("# ")) }
