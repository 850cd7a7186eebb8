package squashfs

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"
	"io/fs"

	"github.com/klauspost/compress/zlib"
)

const (
	workers = 2
	// maxQueued is how many blocks may wait to be compressed or written.
	maxQueued = 4 * workers
	// level is several times as fast as mksquashfs's, for files a little larger.
	level = 5
)

// Node is a file, folder, symbolic link or FIFO. One that is in several folders is hard-linked.
type Node struct {
	// Mode has the type, the permissions and the sticky bit. A Node of another type is left out.
	Mode fs.FileMode
	// ModTime is in seconds since 1970.
	ModTime uint32
	// Children are a folder's. Each name has from 1 to 255 bytes.
	Children map[string]*Node
	// Target is a symbolic link's.
	Target string

	// A file of less than a block is in a fragment, and a larger one has blocks from start on.
	size, start              uint64
	blocks                   []uint32
	fragment, fragmentOffset uint32

	links, number uint32
	position      position
}

// File is where a Writer writes. It is empty at first.
type File interface {
	io.Writer
	io.WriterAt
	io.ReaderAt
}

// Writer writes one file system. After an error, only Close may be called.
type Writer struct {
	file   File
	out    *bufio.Writer
	offset uint64

	work chan *block
	// queued are the blocks that are not written yet, in their order.
	queued []*block
	spare  []*block

	// small gathers the next fragment.
	small         *block
	fragmentCount uint32
	fragments     []fragment
}

type block struct {
	// owner is nil for a fragment.
	owner      *Node
	plain      []byte
	compressed bytes.Buffer
	done       chan struct{}
}

// NewWriter calls start for each goroutine that it needs for compressing. Close ends them.
func NewWriter(file File, start func(work func())) *Writer {
	w := &Writer{file: file, out: bufio.NewWriterSize(file, 1<<20), work: make(chan *block, maxQueued)}
	w.small = w.newBlock(nil)
	// Finish fills in the superblock. The buffer has room for it.
	_ = w.write(make([]byte, binary.Size(superblock{})))
	for range workers {
		start(func() {
			z := newCompressor()
			for b := range w.work {
				z.compress(&b.compressed, b.plain)
				b.done <- struct{}{}
			}
		})
	}
	return w
}

// Close leaves the File open.
func (w *Writer) Close() { close(w.work) }

type compressor struct{ zlib *zlib.Writer }

func newCompressor() compressor {
	z, _ := zlib.NewWriterLevel(nil, level) // It fails only for a bad level.
	return compressor{z}
}

func (c compressor) compress(to *bytes.Buffer, plain []byte) {
	to.Reset()
	c.zlib.Reset(to)
	// Writing to memory cannot fail.
	_, _ = c.zlib.Write(plain)
	_ = c.zlib.Close()
}

// WriteContent stores the next size bytes of content as those of a new file.
func (w *Writer) WriteContent(file *Node, content io.Reader, size int64) error {
	file.size = uint64(size)
	if file.inFragment() {
		if len(w.small.plain)+int(size) > blockSize {
			if err := w.endFragment(); err != nil {
				return err
			}
		}
		file.fragment = w.fragmentCount
		file.fragmentOffset = uint32(len(w.small.plain))
		return w.small.fill(content, int(size))
	}
	for left := size; left > 0; left -= blockSize {
		b := w.newBlock(file)
		if err := b.fill(content, int(min(left, blockSize))); err != nil {
			return err
		}
		if err := w.enqueue(b); err != nil {
			return err
		}
	}
	return nil
}

func (n *Node) inFragment() bool { return n.size > 0 && n.size < blockSize }

func (b *block) fill(content io.Reader, size int) error {
	from := len(b.plain)
	b.plain = b.plain[:from+size]
	_, err := io.ReadFull(content, b.plain[from:])
	return err
}

func (w *Writer) newBlock(owner *Node) *block {
	if len(w.spare) == 0 {
		return &block{owner: owner, plain: make([]byte, 0, blockSize), done: make(chan struct{}, 1)}
	}
	b := w.spare[len(w.spare)-1]
	w.spare = w.spare[:len(w.spare)-1]
	b.owner = owner
	b.plain = b.plain[:0]
	return b
}

func (w *Writer) endFragment() error {
	full := w.small
	if len(full.plain) == 0 {
		return nil
	}
	w.small = w.newBlock(nil)
	w.fragmentCount++
	return w.enqueue(full)
}

func (w *Writer) enqueue(b *block) error {
	w.queued = append(w.queued, b)
	w.work <- b
	return w.writeQueued(maxQueued - 1)
}

// writeQueued writes the oldest blocks, until no more than keep are left.
func (w *Writer) writeQueued(keep int) error {
	for len(w.queued) > keep {
		b := w.queued[0]
		w.queued = w.queued[1:]
		<-b.done
		data := b.compressed.Bytes()
		stored := uint32(len(data))
		if len(data) >= len(b.plain) {
			data = b.plain
			stored = uint32(len(data)) | plainData
		}
		if file := b.owner; file == nil {
			w.fragments = append(w.fragments, fragment{Start: w.offset, Size: stored})
		} else {
			if len(file.blocks) == 0 {
				file.start = w.offset
			}
			file.blocks = append(file.blocks, stored)
		}
		if err := w.write(data); err != nil {
			return err
		}
		w.spare = append(w.spare, b)
	}
	return nil
}

func (w *Writer) write(data []byte) error {
	w.offset += uint64(len(data))
	_, err := w.out.Write(data)
	return err
}

// ReadContent returns a file's first bytes, up to limit. It may be called after Finish.
func (w *Writer) ReadContent(file *Node, limit int) ([]byte, error) {
	if file.inFragment() {
		in := w.fragments[file.fragment]
		data, err := w.readBlock(in.Start, in.Size)
		if err != nil {
			return nil, err
		}
		if uint64(len(data)) < uint64(file.fragmentOffset)+file.size {
			return nil, ErrDamaged
		}
		return data[file.fragmentOffset:][:min(int(file.size), limit)], nil
	}
	var content []byte
	start := file.start
	for _, stored := range file.blocks {
		data, err := w.readBlock(start, stored)
		if err != nil {
			return nil, err
		}
		if content = append(content, data...); len(content) >= limit {
			return content[:limit], nil
		}
		start += uint64(stored &^ plainData)
	}
	return content, nil
}

func (w *Writer) readBlock(start uint64, stored uint32) ([]byte, error) {
	data := io.NewSectionReader(w.file, int64(start), int64(stored&^plainData))
	if stored&plainData != 0 {
		return io.ReadAll(data)
	}
	plain, err := zlib.NewReader(data)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(plain)
}
