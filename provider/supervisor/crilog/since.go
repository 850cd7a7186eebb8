package crilog

import (
	"bytes"
	"time"
)

// scanWindow is the stretch of a log that is read through rather than halved.
const scanWindow = 1 << 20

// skipOlder moves from towards the first record of the given time, and never past
// it. It takes the records to be in order of time, as they are unless the clock was set back.
func skipOlder(segments []*segment, from int64, since time.Time, block []byte) (int64, error) {
	var to int64
	for _, s := range segments {
		to += s.end
	}
	for to-from > scanWindow {
		middle := from + (to-from)/2
		position, at, err := recordAfter(segments, middle, block)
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

// recordAfter finds a record that starts within a block of position, or returns -1.
func recordAfter(segments []*segment, position int64, block []byte) (int64, time.Time, error) {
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
		// What precedes the first newline may be the middle of a record.
		whole := offset == 0
		for line := range bytes.Lines(data) {
			if r, ok := parseRecord(line); ok && whole {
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
