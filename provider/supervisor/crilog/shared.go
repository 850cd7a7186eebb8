package crilog

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/netfs"
)

const (
	// pageSize divides that of every system.
	pageSize = 4 << 10
	// holeTimeout is how long NULs may be a page that is on its way. After that they are the container's.
	holeTimeout = 3 * time.Second
	holePeriod  = 100 * time.Millisecond
)

// ReadShared is Read for a log that this user writes on another host, through a shared file system.
// It refuses a file of another user's. A nil ended says that the Writer has been closed.
func ReadShared(ctx context.Context, path string, opts provider.LogOptions, ended <-chan struct{}, w io.Writer) error {
	revalidate(path)
	return new(Followers).read(ctx, path, opts, ended, w, &sharedLog{live: ended != nil})
}

// sharedLog waits for holes to fill. The writer's host may send a file's pages in any
// order, and until one has arrived, other hosts read NULs in its place.
type sharedLog struct {
	live bool
	// The first settledSize bytes of settled have had their time to arrive.
	settled     *segment
	settledSize int64
}

func (l *sharedLog) readAt(ctx context.Context, s *segment, block []byte, offset int64) (int, error) {
	if uid := int(s.info.Sys().(*syscall.Stat_t).Uid); uid != os.Geteuid() {
		return 0, fmt.Errorf("log %s belongs to user %d", s.file.Name(), uid)
	}
	if l.settled == s && offset < l.settledSize {
		// The entry that goes beyond it is read again, with the wait.
		n, err := s.file.ReadAt(block[:min(int64(len(block)), l.settledSize-offset)], offset)
		if bytes.IndexByte(block[:n], '\n') >= 0 {
			return n, err
		}
	}
	n, err := s.file.ReadAt(block, offset)
	if !l.live || !mayHaveHole(block[:n], offset) {
		return n, err
	}
	info, err := s.file.Stat()
	if err != nil {
		return 0, err
	}
	block = block[:n]
	for deadline := time.Now().Add(holeTimeout); time.Now().Before(deadline); {
		select {
		case <-ctx.Done():
			return 0, ctx.Err()
		case <-time.After(holePeriod):
		}
		netfs.Refresh(s.file)
		if n, err = s.file.ReadAt(block, offset); !mayHaveHole(block[:n], offset) {
			return n, err
		}
	}
	l.settled = s
	l.settledSize = info.Size()
	return n, err
}

// mayHaveHole looks at the last byte of each page in the whole entries of data, as a hole ends with a page.
func mayHaveHole(data []byte, offset int64) bool {
	if len(data) < blockSize {
		data = data[:bytes.LastIndexByte(data, '\n')+1]
	}
	for i := int(pageSize - 1 - offset%pageSize); i < len(data); i += pageSize {
		if data[i] == 0 {
			return true
		}
	}
	return false
}
