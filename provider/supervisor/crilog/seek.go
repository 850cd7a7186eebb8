package crilog

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// maxInterleaved bounds the search for the first part of a long line through
// entries of the other stream. Without it, the only line on stderr would send
// the search through the whole log.
const maxInterleaved = 1 << 20

// findTail returns, for each stream, the position from which its entries belong
// to the last lines of the log. Positions count through all segments.
func findTail(ctx context.Context, segments []*segment, lines int64, only provider.LogStream) ([2]int64, error) {
	var base int64
	for _, s := range segments {
		base += s.end
	}
	t := tailFinder{linesLeft: lines, only: only, start: [2]int64{base, base}}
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

// tailFinder counts lines backwards.
type tailFinder struct {
	linesLeft int64
	only      provider.LogStream
	start     [2]int64
	seen      [2]bool
	// open says that the stream's earliest line so far may have earlier parts.
	open [2]bool
}

func (t *tailFinder) done(position int64) bool {
	for i, open := range t.open {
		if open && t.start[i]-position < maxInterleaved {
			return false
		}
	}
	return t.linesLeft <= 0
}

// scan visits the entries of data, last first, and returns how much at its start
// is left for the next block.
func (t *tailFinder) scan(data []byte, position int64, startsFile bool) int {
	end := len(data)
	for end > 0 {
		start := bytes.LastIndexByte(data[:end-1], '\n') + 1
		if start == 0 && !startsFile {
			break
		}
		if r, ok := parseEntry(data[start : end-1]); ok {
			t.visit(r, position+int64(start))
		}
		end = start
	}
	if end == len(data) {
		return 0 // too long to be an entry
	}
	return end
}

func (t *tailFinder) visit(r logEntry, position int64) {
	if t.only != "" && t.only != streams()[r.stream] {
		return
	}
	if endsLine := !r.partial || !t.seen[r.stream]; endsLine {
		t.open[r.stream] = t.linesLeft > 0
		t.linesLeft--
	}
	t.seen[r.stream] = true
	if t.open[r.stream] {
		t.start[r.stream] = position
	}
}

// scanWindow is the length below which a linear read replaces the binary search.
const scanWindow = 1 << 20

// skipOlder advances from towards the first entry at or after since, and never past it. Its binary
// search assumes that entries are in time order, as they are unless the clock was set back.
func skipOlder(segments []*segment, from int64, since time.Time, block []byte) (int64, error) {
	var to int64
	for _, s := range segments {
		to += s.end
	}
	for to-from > scanWindow {
		middle := from + (to-from)/2
		position, at, err := entryAfter(segments, middle, block)
		if err != nil {
			return 0, err
		}
		if position >= 0 && at.Before(since) {
			from = position
		} else {
			to = middle
		}
	}
	return from, nil
}

// entryAfter finds an entry that starts within a block of position, or returns -1.
func entryAfter(segments []*segment, position int64, block []byte) (int64, time.Time, error) {
	offset := position
	for _, s := range segments {
		if offset >= s.end {
			offset -= s.end
			continue
		}
		data := block[:min(blockSize, s.end-offset)]
		if _, err := s.file.ReadAt(data, offset); err != nil {
			return 0, time.Time{}, err
		}
		// What precedes the first newline may be the middle of an entry.
		whole := offset == 0
		for line := range bytes.Lines(data) {
			if r, ok := parseEntry(line); ok && whole {
				return position, r.time, nil
			}
			position, whole = position+int64(len(line)), true
		}
		if offset+int64(len(data)) < s.end {
			break
		}
		offset = 0
	}
	return -1, time.Time{}, nil
}
