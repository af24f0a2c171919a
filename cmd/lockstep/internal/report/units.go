package report

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// number groups the digits of a count in threes.
func number[T int | int64](n T) string {
	digits := strconv.FormatInt(int64(n), 10)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

// count gives a number with its noun.
func count[T int | int64](n T, noun string) string {
	switch {
	case n == 1:
	case strings.HasSuffix(noun, "ch"):
		noun += "es"
	default:
		noun += "s"
	}
	return number(n) + " " + noun
}

// size gives a number of bytes in a binary unit, as memory is measured.
func size(bytes int64) string { return scaled(bytes, 1024, "KiB", "MiB", "GiB", "TiB", "PiB", "EiB") }

// traffic gives a number of bytes in a decimal unit, as networks and disks are rated.
func traffic(bytes int64) string { return scaled(bytes, 1000, "kB", "MB", "GB", "TB", "PB", "EB") }

func scaled(bytes int64, base float64, units ...string) string {
	amount := float64(bytes) / base
	if amount < 1 {
		return count(bytes, "byte")
	}
	for ; amount >= base; units = units[1:] {
		amount /= base
	}
	return fmt.Sprintf("%.1f %s", amount, units[0])
}

// nanoseconds gives a time to three digits.
func nanoseconds(n int64) string {
	unit := time.Duration(1)
	for time.Duration(n)/unit >= 1000 {
		unit *= 10
	}
	return time.Duration(n).Round(unit).String()
}
