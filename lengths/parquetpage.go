package lengths

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"io"
	"iter"
	"math/bits"
	"slices"
	"sync"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"
	"github.com/pierrec/lz4/v4"
)

// A page is a data page of a Parquet column, ready to be read.
type page struct {
	count       int // of levels
	repetitions runs
	definitions runs
	values      values
}

// A pageReader decodes the pages of one column chunk.
type pageReader struct {
	*parquetColumn
	*pageBuffers
	codec      format.CompressionCodec
	withValues bool
	dictionary *vector
}

type pageBuffers struct{ stored, plain []byte }

var pageBufferPool = sync.Pool{New: func() any { return new(pageBuffers) }}

// pages yields a chunk's data pages, each valid until the next. Their values are there
// only if asked for.
func (c *parquetColumn) pages(in *input, chunk *format.ColumnMetaData, withValues bool) iter.Seq2[*page, error] {
	return func(yield func(*page, error) bool) {
		r := pageReader{parquetColumn: c, codec: chunk.Codec, withValues: withValues}
		r.pageBuffers = pageBufferPool.Get().(*pageBuffers)
		defer pageBufferPool.Put(r.pageBuffers)

		start := chunk.DataPageOffset
		if offset := chunk.DictionaryPageOffset; 0 < offset && offset < start {
			start = offset
		}
		stream := bufio.NewReader(io.NewSectionReader(in.disk, start, in.size))
		headers := thrift.NewDecoder(new(thrift.CompactProtocol).NewReader(stream))
		for left := chunk.NumValues; left > 0; {
			var h format.PageHeader
			if headers.Decode(&h) != nil ||
				!within(h.CompressedPageSize, in.size) || !within(h.UncompressedPageSize, chunk.TotalUncompressedSize) {
				yield(nil, damaged("a page header of %s does not decode", subject(c.name)))
				return
			}
			p, err := r.read(&h, stream)
			if p == nil && err == nil {
				continue
			}
			if err == nil {
				if left -= int64(p.count); p.count < 0 || left < 0 {
					err = damaged("the pages of %s do not add up to its size", subject(c.name))
				}
			}
			if !yield(p, err) || err != nil {
				return
			}
		}
	}
}

func within(size int32, most int64) bool { return 0 <= size && int64(size) <= most }

// read reads the page under a header. It returns nil for one that is not a data page.
func (r *pageReader) read(h *format.PageHeader, stream io.Reader) (*page, error) {
	stored := resize(&r.stored, int(h.CompressedPageSize))
	if _, err := io.ReadFull(stream, stored); err != nil {
		return nil, readFailure(err)
	}
	if h.CRC != 0 && uint32(h.CRC) != crc32.ChecksumIEEE(stored) {
		return nil, damaged("a page of %s fails its checksum", subject(r.name))
	}
	size := int(h.UncompressedPageSize)
	switch {
	case h.Type == format.DataPage:
		return r.version1(&h.DataPageHeader.V, stored, size)
	case h.Type == format.DataPageV2:
		return r.version2(&h.DataPageHeaderV2.V, stored, size)
	case h.Type == format.DictionaryPage && r.withValues:
		data, err := r.decompress(stored, size)
		r.dictionary = new(plainVector(slices.Clip(bytes.Clone(data)), r.dtype))
		return nil, err
	}
	return nil, nil
}

// version1 decodes a page that is compressed as a whole, with its size before each kind of level.
func (r *pageReader) version1(h *format.DataPageHeader, stored []byte, size int) (*page, error) {
	if r.fullLevel > 0 && h.DefinitionLevelEncoding != format.RLE {
		return nil, unsupported("the level encoding %v", h.DefinitionLevelEncoding)
	}
	data, err := r.decompress(stored, size)
	if err != nil {
		return nil, err
	}
	var repetitions, definitions []byte
	if r.itemLevel > 0 {
		repetitions, data = cutSized(data)
	}
	if r.fullLevel > 0 {
		definitions, data = cutSized(data)
	}
	return r.newPage(int(h.NumValues), repetitions, definitions, h.Encoding, data)
}

// version2 decodes a page whose levels come first, uncompressed.
func (r *pageReader) version2(h *format.DataPageHeaderV2, stored []byte, size int) (_ *page, err error) {
	repetitions, data := cut(stored, int(h.RepetitionLevelsByteLength))
	definitions, data := cut(data, int(h.DefinitionLevelsByteLength))
	if r.withValues && len(data) > 0 && (h.IsCompressed.V || !h.IsCompressed.Valid) {
		if data, err = r.decompress(data, size-len(repetitions)-len(definitions)); err != nil {
			return nil, err
		}
	}
	return r.newPage(int(h.NumValues), repetitions, definitions, h.Encoding, data)
}

func (r *pageReader) newPage(count int, repetitions, definitions []byte, e format.Encoding, data []byte) (*page, error) {
	var err error
	p := &page{
		count:       count,
		repetitions: newRuns(repetitions, min(r.itemLevel, 1)),
		definitions: newRuns(definitions, bits.Len(uint(r.fullLevel))),
	}
	if r.withValues && len(data) > 0 {
		p.values, err = decodeValues(data, e, r.dtype, count, r.dictionary)
	}
	return p, err
}

var zstdPages = sync.OnceValue(func() *zstd.Decoder {
	d, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecodeAllCapLimit(true)) // valid options
	return d
})

// decompress returns the size bytes that stored stands for.
func (r *pageReader) decompress(stored []byte, size int) ([]byte, error) {
	if r.codec == format.Uncompressed {
		return stored, nil
	}
	plain := resize(&r.plain, size)
	var n int
	var err error
	switch r.codec {
	case format.Snappy:
		if n, err = snappy.DecodedLen(stored); n == size && err == nil {
			_, err = snappy.Decode(plain, stored)
		}
	case format.Zstd:
		plain, err = zstdPages().DecodeAll(stored, plain[:0])
		n = len(plain)
	case format.Lz4Raw:
		n, err = lz4.UncompressBlock(stored, plain)
	case format.Brotli:
		n, err = readWhole(brotli.NewReader(bytes.NewReader(stored)), plain)
	case format.Gzip:
		var z *gzip.Reader
		if z, err = gzip.NewReader(bytes.NewReader(stored)); err == nil {
			n, err = readWhole(z, plain)
		}
	default:
		return nil, unsupported("the compression %v", r.codec)
	}
	if err != nil || n != size {
		return nil, damaged("a page of %s does not decompress", subject(r.name))
	}
	return plain, nil
}

// readWhole fills buf and reads on to the end of r, where a stream checks its checksum.
func readWhole(r io.Reader, buf []byte) (int, error) {
	n, err := io.ReadFull(r, buf)
	if err != nil {
		return n, err
	}
	extra, err := io.Copy(io.Discard, io.LimitReader(r, 1))
	return n + int(extra), err
}

// resize returns n bytes of a reusable buffer, with no capacity beyond them to slice into.
func resize(buffer *[]byte, n int) []byte {
	*buffer = slices.Grow((*buffer)[:0], n)
	return (*buffer)[:n:n]
}

func cut(data []byte, n int) (head, rest []byte) { return data[:n:n], data[n:] }

// cutSized cuts off a part that starts with its size.
func cutSized(data []byte) (part, rest []byte) {
	return cut(data[4:], int(binary.LittleEndian.Uint32(data)))
}
