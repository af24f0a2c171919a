package parquet

import (
	"bufio"
	"encoding/binary"
	"hash/crc32"
	"io"
	"math/bits"
	"slices"
	"sync"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"

	"github.com/lockstep/lockstep/lengths/internal/columnar"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// A page is what is left to read of a data page of lists.
type page struct {
	left                     int // levels
	repetitions, definitions *runs
	values                   values // nil if only the lists' sizes are needed
}

// A pageReader reads the pages of a column chunk of lists. parquet-go's own decodes every token
// and expands every level, which with a mask is slower than pyarrow.
type pageReader struct {
	field
	*pageBuffers
	needs      columnar.Needs
	chunk      *format.ColumnMetaData
	size       int64 // of the file
	left       int64 // levels in the pages to come
	stream     *bufio.Reader
	dictionary []float64
}

type pageBuffers struct{ stored, plain, values []byte }

var pageBufferPool = sync.Pool{New: func() any { return new(pageBuffers) }}

var errPage = fault.Damaged("a page does not decode")

func newPageReader(f field, stored *parquet.File, chunk *format.ColumnMetaData, needs columnar.Needs) *pageReader {
	start := chunk.DataPageOffset
	if offset := chunk.DictionaryPageOffset; 0 < offset && offset < start {
		start = offset
	}
	return &pageReader{
		field: f, pageBuffers: pageBufferPool.Get().(*pageBuffers), needs: needs, chunk: chunk,
		size: stored.Size(), left: chunk.NumValues, stream: bufio.NewReader(io.NewSectionReader(stored, start, stored.Size())),
	}
}

// next returns a page that is valid until the call after. It is empty if it holds no rows.
func (r *pageReader) next() (p page, err error) {
	if r.left <= 0 {
		if r.pageBuffers != nil {
			pageBufferPool.Put(r.pageBuffers)
			r.pageBuffers = nil
		}
		return p, io.EOF
	}
	var h format.PageHeader
	if thrift.NewDecoder(new(thrift.CompactProtocol).NewReader(r.stream)).Decode(&h) != nil ||
		!within(h.CompressedPageSize, r.size) || !within(h.UncompressedPageSize, r.chunk.TotalUncompressedSize) {
		return p, errPage
	}
	r.stored = slices.Grow(r.stored[:0], int(h.CompressedPageSize))[:h.CompressedPageSize]
	if _, err := io.ReadFull(r.stream, r.stored); err != nil {
		return p, fault.OfRead(err)
	}
	switch {
	case h.CRC != 0 && uint32(h.CRC) != crc32.ChecksumIEEE(r.stored):
		return p, fault.Damaged("a page fails its checksum")
	case h.Type == format.DataPage:
		return r.version1(&h.DataPageHeader.V, h.UncompressedPageSize)
	case h.Type == format.DataPageV2:
		return r.version2(&h.DataPageHeaderV2.V, h.UncompressedPageSize)
	case h.Type == format.DictionaryPage && r.decodes():
		err = r.readDictionary(h.UncompressedPageSize)
	}
	return p, err
}

// decodes reports whether the pages' values are needed, and not only their levels.
func (r *pageReader) decodes() bool { return r.needs.Zeros || r.needs.Items }

func within(size int32, most int64) bool { return 0 <= size && int64(size) <= most }

func (r *pageReader) readDictionary(size int32) error {
	data, err := r.decompress(r.stored, size)
	if err != nil {
		return err
	}
	entries, err := r.valuesIn(data, format.Plain)
	if err != nil {
		return err
	}
	for ok := true; ok; {
		r.dictionary, ok = entries.appendTo(r.dictionary, 1)
	}
	return nil
}

// version1 decodes a page that is compressed as a whole, with its size before each kind of level.
func (r *pageReader) version1(h *format.DataPageHeader, size int32) (page, error) {
	if h.DefinitionLevelEncoding != format.RLE {
		return page{}, fault.Unsupported("the level encoding %v", h.DefinitionLevelEncoding)
	}
	data, err := r.decompress(r.stored, size)
	if err != nil {
		return page{}, err
	}
	var levels [2][]byte
	for i := range levels {
		if len(data) < 4 || int(binary.LittleEndian.Uint32(data)) > len(data)-4 {
			return page{}, errPage
		}
		end := 4 + int(binary.LittleEndian.Uint32(data))
		levels[i], data = data[4:end], data[end:]
	}
	return r.newPage(h.NumValues, levels[0], levels[1], data, h.Encoding)
}

// version2 decodes a page whose levels come first, uncompressed.
func (r *pageReader) version2(h *format.DataPageHeaderV2, size int32) (_ page, err error) {
	middle, end := h.RepetitionLevelsByteLength, h.RepetitionLevelsByteLength+h.DefinitionLevelsByteLength
	if !within(middle, int64(end)) || !within(end, min(int64(len(r.stored)), int64(size))) {
		return page{}, errPage
	}
	data := r.stored[end:]
	if r.decodes() && len(data) > 0 && (h.IsCompressed.V || !h.IsCompressed.Valid) {
		if data, err = r.decompress(data, size-end); err != nil {
			return page{}, err
		}
	}
	return r.newPage(h.NumValues, r.stored[:middle], r.stored[middle:end], data, h.Encoding)
}

func (r *pageReader) newPage(count int32, repetitions, definitions, data []byte, e format.Encoding) (p page, err error) {
	if !within(count, r.left) {
		return p, errPage
	}
	r.left -= int64(count)
	p = page{left: int(count), repetitions: newRuns(repetitions, 1)}
	p.definitions = newRuns(definitions, bits.Len(uint(r.leaf.MaxDefinitionLevel())))
	if r.decodes() {
		p.values, err = r.valuesIn(data, e)
	}
	return p, err
}

func (r *pageReader) decompress(stored []byte, size int32) (_ []byte, err error) {
	if r.chunk.Codec == format.Uncompressed {
		return stored, nil
	}
	r.plain, err = parquet.LookupCompressionCodec(r.chunk.Codec).Decode(slices.Grow(r.plain[:0], int(size)), stored)
	if err != nil || len(r.plain) != int(size) {
		return nil, errPage
	}
	return r.plain, nil
}
