package crilog

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/netfs"
)

// rotationLayout is the kubelet's suffix, with nanoseconds so that names stay unique.
const rotationLayout = "20060102-150405.000000000"

// rotations lists the log's rotated files, oldest first.
func rotations(path string) ([]string, error) {
	entries, err := os.ReadDir(filepath.Dir(path))
	if err != nil {
		return nil, ignoreMissing(err)
	}
	var found []string
	for _, entry := range entries {
		if _, ok := rotatedAt(path, entry.Name()); ok {
			found = append(found, filepath.Join(filepath.Dir(path), entry.Name()))
		}
	}
	return found, nil
}

func rotatedAt(path, name string) (time.Time, bool) {
	suffix, ok := strings.CutPrefix(filepath.Base(name), filepath.Base(path)+".")
	if !ok {
		return time.Time{}, false
	}
	at, err := time.Parse(rotationLayout, suffix)
	return at, err == nil
}

// nextRotation names a file that sorts after all of older, even if the clock went back.
func nextRotation(path string, older []string) string {
	at := time.Now().UTC()
	if len(older) > 0 {
		if last, _ := rotatedAt(path, older[len(older)-1]); !at.After(last) {
			at = last.Add(time.Nanosecond)
		}
	}
	return path + "." + at.Format(rotationLayout)
}

// Remove deletes the log and its rotations. A log that is gone already is no error.
func Remove(path string) error {
	names, err := rotations(path)
	if err != nil {
		return err
	}
	return removeInOrder(append(names, path))
}

// removeInOrder stops at the first failure: readers rely on older files going first.
func removeInOrder(names []string) error {
	for _, name := range names {
		if err := ignoreMissing(os.Remove(name)); err != nil {
			return err
		}
	}
	return nil
}

// Size is the length in bytes of the log and its rotations; zero if there is none.
func Size(path string) (int64, error) {
	names, err := rotations(path)
	if err != nil {
		return 0, err
	}
	var total int64
	for _, name := range append(names, path) {
		info, err := os.Stat(name)
		if err == nil {
			total += info.Size()
		} else if !errors.Is(err, fs.ErrNotExist) {
			return 0, err
		}
	}
	return total, nil
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// isGone knows NFS's word for a file that another host has removed.
func isGone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ESTALE) }

// revalidate makes another host's writes and rotations show.
func revalidate(path string) {
	netfs.Revalidate(filepath.Dir(path))
	netfs.Revalidate(path)
}

// segment is one file of a log. Held open, it stays readable through renaming
// and removal, and no other file can take its identity.
type segment struct {
	file *os.File
	info fs.FileInfo
	// end is where the last whole entry ended when the file was opened.
	end int64
}

func openSegment(name string) (*segment, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	netfs.Refresh(file)
	s := &segment{file: file}
	if s.info, err = file.Stat(); err == nil {
		s.end, err = lastEntryEnd(file, s.info.Size())
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return s, nil
}

func closeSegments(segments []*segment) {
	for _, s := range segments {
		_ = s.file.Close() // only read from
	}
}

// openSegments opens the files that the log had at one instant, oldest first.
func openSegments(ctx context.Context, path string) ([]*segment, error) {
	for ctx.Err() == nil {
		before, err := rotations(path)
		if err != nil {
			return nil, err
		}
		var segments []*segment
		if live, err := openSegment(path); err == nil {
			segments = append(segments, live)
		} else if !isGone(err) {
			return nil, err
		}
		after, err := rotations(path)
		if err != nil {
			closeSegments(segments)
			return nil, err
		}
		if !slices.Equal(before, after) {
			closeSegments(segments) // rotated meanwhile: the live file's place is unknown
			continue
		}
		for _, name := range slices.Backward(after) {
			s, err := openSegment(name)
			if isGone(err) {
				break // pruned, and the older ones before it
			}
			if err != nil {
				closeSegments(segments)
				return nil, err
			}
			segments = append(segments, s)
		}
		if len(segments) == 0 && len(after) > 0 {
			continue // pruned, so there is a live file by now
		}
		slices.Reverse(segments)
		return segments, nil
	}
	return nil, ctx.Err()
}

// openNewer opens the files that came after s. If there are any, s is complete.
func (s *segment) openNewer(ctx context.Context, path string) ([]*segment, error) {
	if info, err := os.Stat(path); err == nil && os.SameFile(info, s.info) {
		return nil, nil
	}
	all, err := openSegments(ctx, path)
	// If s was pruned, all that is left is newer.
	seen := 1 + slices.IndexFunc(all, func(other *segment) bool { return os.SameFile(other.info, s.info) })
	if seen > 0 {
		// FUSE may know a file by its name, and would give the old descriptor the size of the new live file.
		s.file, all[seen-1].file = all[seen-1].file, s.file
	}
	closeSegments(all[:seen])
	return all[seen:], err
}

// lastEntryEnd finds the offset after the last newline in the first size bytes.
func lastEntryEnd(file *os.File, size int64) (int64, error) {
	block := make([]byte, min(size, 4<<10))
	for size > 0 {
		start := max(0, size-int64(len(block)))
		n, err := file.ReadAt(block[:size-start], start)
		if err != nil && !errors.Is(err, io.EOF) {
			return 0, err
		}
		if i := bytes.LastIndexByte(block[:n], '\n'); i >= 0 {
			return start + int64(i) + 1, nil
		}
		size = start
	}
	return 0, nil
}
