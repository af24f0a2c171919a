package json

import (
	"bytes"
	"encoding/binary"
	"math/bits"

	"github.com/lockstep/lockstep/lengths/internal/column"
)

// Nearly all of a tokenized file is lists of integers and plain strings. These loops check
// both a word of eight bytes at a time, and leave whatever else they meet to the scanner.
//
// A set is a word with the top bit set in the bytes that belong to it. Shifting a set left
// by a byte turns "is a comma" into "follows a comma".

const (
	ones = 0x0101010101010101
	tops = 0x80 * ones
)

// atLeast is the set of bytes from c up. Adding to ASCII carries into no other byte.
func atLeast(ascii, c uint64) uint64 { return (ascii + (0x80-c)*ones) & tops }

// equal is the set of bytes that are c.
func equal(ascii, c uint64) uint64 { return (tops - (ascii ^ c*ones)) & tops }

// countIntegers adds to t the integers, each with its comma, that start text, and returns
// the number of bytes that they take. A single space may follow a comma.
func countIntegers(text []byte, t *column.Tally) int {
	var items, zeros, end int
	// The sets of the word before. The text is taken to follow a comma.
	var lastDigit, lastMinus, lastZero uint64
	lastComma := uint64(tops)
	for ; end+8 <= len(text); end += 8 {
		word := binary.LittleEndian.Uint64(text[end:])
		ascii := word &^ tops
		digit := atLeast(ascii, '0') &^ atLeast(ascii, '9'+1)
		comma, space, minus := equal(ascii, ','), equal(ascii, ' '), equal(ascii, '-')

		afterDigit := digit<<8 | lastDigit>>56
		zero := equal(ascii, '0') &^ afterDigit // starts a number, so must be all of it
		afterZero := zero<<8 | lastZero>>56
		legal := digit&^afterZero |
			comma&afterDigit |
			space&(comma<<8|lastComma>>56) |
			minus&^(afterDigit|minus<<8|lastMinus>>56)
		if legal&^word != tops {
			break
		}
		items += count(comma)
		zeros += count(comma & afterZero)
		lastDigit, lastComma, lastMinus, lastZero = digit, comma, minus, zero
	}
	t.Items += items
	t.Zeros += zeros
	return bytes.LastIndexByte(text[:end], ',') + 1
}

// count is the size of a set: the multiplication sums all bytes into the top one.
func count(set uint64) int { return int((set >> 7) * ones >> 56) }

// flatWords returns how many bytes, in whole words, start text with no quote or bracket.
func flatWords(text []byte) int {
	n := 0
	for ; n+8 <= len(text); n += 8 {
		ascii := binary.LittleEndian.Uint64(text[n:]) &^ tops
		if atLeast(ascii, '[')|equal(ascii, '"') != 0 {
			break
		}
	}
	return n
}

// plainBytes returns how many bytes start text that are no quote, backslash or control.
func plainBytes(text []byte) int {
	n := 0
	for ; n+8 <= len(text); n += 8 {
		word := binary.LittleEndian.Uint64(text[n:])
		ascii := word &^ tops
		special := (equal(ascii, '"') | equal(ascii, '\\') | tops&^atLeast(ascii, ' ')) &^ word
		if special != 0 {
			return n + bits.TrailingZeros64(special)/8
		}
	}
	for n < len(text) && text[n] >= ' ' && text[n] != '"' && text[n] != '\\' {
		n++
	}
	return n
}
