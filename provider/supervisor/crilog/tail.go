package crilog

import (
	"bytes"
	"context"
	"slices"

	"github.com/vkubelet/vkubelet/provider"
)

// maxInterleaved bounds the search for the first part of a long line through
// records of the other stream. Without it, the only line on stderr would send
// the search through the whole log.
const maxInterleaved = 1 << 20

// findTail returns, for each stream, the position from which its records belong
// to the last lines of the log. Positions count through all segments.
func findTail(ctx context.Context, segments []*segment, lines int64, only provider.LogStream) ([2]int64, error) {
	var base int64
	for _, s := range segments {
		base += s.end
	}
	t := tail{missing: lines, only: only, start: [2]int64{base, base}}
	block := make([]byte, blockSize)
	for _, s := range slices.Backward(segments) {
		base -= s.end
		for end := s.end; end > 0 && !t.done(base+end); {
			if err := ctx.Err(); err != nil {
				return t.start, err
			}
			start := max(0, end-blockSize)
			data := block[:end-start]
			if _, err := s.file.ReadAt(data, start); err != nil {
				return t.start, err
			}
			end = start + int64(t.scan(data, base+start, start == 0))
		}
	}
	return t.start, nil
}

// tail counts lines backwards.
type tail struct {
	missing int64
	only    provider.LogStream
	start   [2]int64
	seen    [2]bool
	// open says that the stream's earliest line so far may have earlier parts.
	open [2]bool
}

func (t *tail) done(position int64) bool {
	for i, open := range t.open {
		if open && t.start[i]-position < maxInterleaved {
			return false
		}
	}
	return t.missing <= 0
}

// scan visits the records of data, last first, and returns how much at its start
// is left for the next block.
func (t *tail) scan(data []byte, position int64, startsFile bool) int {
	end := len(data)
	for end > 0 {
		start := bytes.LastIndexByte(data[:end-1], '\n') + 1
		if start == 0 && !startsFile {
			break
		}
		if r, ok := parseRecord(data[start : end-1]); ok {
			t.visit(r, position+int64(start))
		}
		end = start
	}
	if end == len(data) {
		return 0 // too long to be a record
	}
	return end
}

func (t *tail) visit(r record, position int64) {
	if t.only != "" && t.only != streams()[r.stream] {
		return
	}
	if endsLine := !r.partial || !t.seen[r.stream]; endsLine {
		t.open[r.stream] = t.missing > 0
		t.missing--
	}
	t.seen[r.stream] = true
	if t.open[r.stream] {
		t.start[r.stream] = position
	}
}
