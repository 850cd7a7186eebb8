package offline

import (
	"context"
	"slices"
	"time"

	"github.com/vkubelet/vkubelet/provider/records"
)

const (
	// A file follows writeBurst changes at once, and then one each writeInterval, which spares
	// a flash disk. A write that fails is tried again after writeInterval.
	writeBurst    = 5
	writeInterval = 20 * time.Second
	// batchSize bounds the writes that an urgent one may have to wait for.
	batchSize = 8
)

// fileState is guarded by the store's lock.
type fileState struct {
	// users counts the pods that need the file. With none, it is to be removed.
	users int
	// pending returns the content that is yet to be written. It is nil if there is none.
	pending func() (record, error)
	// current says that content has been given since the agent started, so that only a change needs a save.
	current bool
	onDisk  bool
	// saves counts the calls of save, and savesDone those whose content has reached the disk.
	saves, savesDone int
	// urgent says that a container's start waits for the file, so that it is written first and is not paced.
	urgent bool
	// burstFullAt is when the file may again have a whole burst of writes.
	burstFullAt time.Time
	// retryAt is zero unless the last attempt failed.
	retryAt time.Time
}

// dueAt is when the file is next to be written or removed.
func (f *fileState) dueAt() (at time.Time, due bool) {
	switch {
	case f.users > 0 && f.pending == nil:
		return time.Time{}, false
	case !f.retryAt.IsZero():
		return f.retryAt, true
	case f.users == 0, f.urgent:
		return time.Time{}, true
	}
	return f.burstFullAt.Add(-(writeBurst - 1) * writeInterval), true
}

// settled reports whether the file is on disk as of the given number of saves, or will not be soon.
func (f *fileState) settled(saves int) bool {
	return f.onDisk && f.savesDone >= saves || f.users == 0 || !f.retryAt.IsZero()
}

// acquire keeps the files until release. The caller holds the lock, as for release and save.
func (s *Store) acquire(names ...fileName) {
	for _, name := range names {
		if s.files[name] == nil {
			s.files[name] = &fileState{}
		}
		s.files[name].users++
	}
}

func (s *Store) release(names ...fileName) {
	for _, name := range names {
		file := s.files[name]
		file.users--
		if file.users == 0 {
			file.pending = nil
			file.current = false
			file.retryAt = time.Time{}
			s.wake.Notify()
		}
	}
}

// save has the file written, if a pod needs it. Run calls content, with no lock held.
func (s *Store) save(name fileName, content func() (record, error)) {
	if file := s.files[name]; file != nil && file.users > 0 {
		file.pending = content
		file.current = true
		file.saves++
		s.wake.Notify()
	}
}

// Run writes and removes files until ctx ends, and then writes what is left. It returns
// nil: a write that fails is logged and tried again.
func (s *Store) Run(ctx context.Context) error {
	for ctx.Err() == nil {
		batch, next := s.takeBatch(time.Now(), batchSize)
		if len(batch) > 0 {
			s.writeBatch(batch)
			continue
		}
		var due <-chan time.Time
		if !next.IsZero() {
			due = time.After(time.Until(next))
		}
		select {
		case <-ctx.Done():
		case <-s.wake:
		case <-due:
		}
	}
	// No file is ever due later than this.
	batch, _ := s.takeBatch(time.Now().Add(writeInterval), 0)
	s.writeBatch(batch)
	return nil
}

// change is the writing or, with no content, the removal of one file.
type change struct {
	name    fileName
	file    *fileState
	content func() (record, error)
	saves   int

	written bool
	err     error
}

// takeBatch returns the changes that are due by now, up to limit unless that is 0, and
// when the first of those that are not due will be.
func (s *Store) takeBatch(now time.Time, limit int) (batch []change, next time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, file := range s.files {
		switch at, due := file.dueAt(); {
		case !due:
		case !at.After(now):
			batch = append(batch, change{name: name, file: file, content: file.pending, saves: file.saves})
		case next.IsZero() || at.Before(next):
			next = at
		}
	}
	if limit > 0 {
		if slices.ContainsFunc(batch, func(c change) bool { return c.file.urgent }) {
			batch = slices.DeleteFunc(batch, func(c change) bool { return !c.file.urgent })
		}
		batch = batch[:min(len(batch), limit)]
	}
	for _, c := range batch {
		c.file.pending = nil
		if c.content == nil {
			c.file.onDisk = false
		}
	}
	return batch, next
}

func (s *Store) writeBatch(batch []change) {
	for i := range batch {
		batch[i].written, batch[i].err = s.apply(batch[i])
	}
	if slices.ContainsFunc(batch, func(c change) bool { return c.written && c.err == nil }) {
		if err := records.SyncFolder(s.disk.folder); err != nil {
			s.log.Warn("cannot flush the last known pods to disk", "path", s.disk.folder, "error", err)
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range batch {
		s.finish(c)
	}
	close(s.progress)
	s.progress = make(chan struct{})
}

func (s *Store) apply(c change) (written bool, err error) {
	if c.content == nil {
		return true, s.disk.remove(c.name)
	}
	content, err := c.content()
	if err != nil {
		return false, err
	}
	return s.disk.write(c.name, content)
}

// finish notes the outcome of a change. The caller holds the lock.
func (s *Store) finish(c change) {
	file, now := c.file, time.Now()
	file.urgent = false
	if c.err != nil {
		if file.retryAt.IsZero() {
			s.log.Warn("cannot update what pods need to start offline; retrying", "path", s.disk.path(c.name), "error", c.err)
		}
		file.retryAt = now.Add(writeInterval)
		if file.pending == nil && file.current {
			file.pending = c.content
		}
		return
	}
	file.retryAt = time.Time{}
	if c.content == nil {
		if file.users == 0 {
			delete(s.files, c.name)
		}
		return
	}
	file.onDisk = true
	file.savesDone = c.saves
	if c.written {
		// Urgent writes are not paced, so the wait needs a limit.
		wait := max(file.burstFullAt.Sub(now), 0) + writeInterval
		file.burstFullAt = now.Add(min(wait, writeBurst*writeInterval))
	}
}
