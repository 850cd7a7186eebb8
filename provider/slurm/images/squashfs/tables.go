package squashfs

import (
	"bytes"
	"encoding/binary"
	"io/fs"
	"maps"
	"math"
	"slices"
)

// maxRun is the most entries under one dirHeader.
const maxRun = 256

// Finish writes the tree. Content that no Node in it has stays in the file, out of reach.
func (w *Writer) Finish(root *Node) error {
	if err := w.endFragment(); err != nil {
		return err
	}
	if err := w.writeQueued(0); err != nil {
		return err
	}
	z := newCompressor()
	tree := treeTables{inodes: table{compressor: z}, dirs: table{compressor: z}}
	count := countLinks(root)
	// By convention, the root's parent is one more than the last inode.
	tree.add(root, count+1)

	super := superblock{
		Magic: magic, Major: 4, Compression: gzipID, Flags: noXattrsFlag, BlockSize: blockSize, BlockLog: blockLog,
		Inodes: count, Fragments: w.fragmentCount, IDs: 1, XattrTable: noTable, ExportTable: noTable,
		Root: uint64(root.position.block)<<16 | uint64(root.position.offset),
	}
	// Readers require this order.
	var tail []byte
	offset := func() uint64 { return w.offset + uint64(len(tail)) }
	addIndexed := func(entries []byte) (index uint64) {
		t := table{compressor: z}
		var starts []uint64
		for part := range slices.Chunk(entries, metadataSize) {
			starts = append(starts, offset()+uint64(t.position().block))
			t.add(part)
		}
		tail = append(tail, t.finish()...)
		index = offset()
		tail = encode(tail, starts)
		return index
	}
	super.InodeTable = offset()
	tail = append(tail, tree.inodes.finish()...)
	super.DirTable = offset()
	tail = append(tail, tree.dirs.finish()...)
	super.FragmentTable = addIndexed(encode(nil, w.fragments))
	super.IDTable = addIndexed(encode(nil, uint32(0)))
	super.BytesUsed = offset()
	tail = append(tail, make([]byte, padded(offset())-offset())...)

	if err := w.write(tail); err != nil {
		return err
	}
	if err := w.out.Flush(); err != nil {
		return err
	}
	_, err := w.file.WriteAt(encode(nil, super), 0)
	return err
}

// table is metadata in blocks, each of which is compressed by itself.
type table struct {
	compressor compressor
	stored     []byte
	pending    []byte
	scratch    bytes.Buffer
}

// position is where a block begins in its table, and a place in that block's plain bytes.
type position struct {
	block  uint32
	offset uint16
}

func (t *table) position() position { return position{uint32(len(t.stored)), uint16(len(t.pending))} }

func (t *table) add(data []byte) {
	t.pending = append(t.pending, data...)
	for len(t.pending) >= metadataSize {
		t.store(t.pending[:metadataSize])
		t.pending = t.pending[metadataSize:]
	}
}

func (t *table) store(plain []byte) {
	t.compressor.compress(&t.scratch, plain)
	data := t.scratch.Bytes()
	size := uint16(len(data))
	if len(data) >= len(plain) {
		data = plain
		size = uint16(len(data)) | plainMetadata
	}
	t.stored = append(binary.LittleEndian.AppendUint16(t.stored, size), data...)
}

func (t *table) finish() []byte {
	if len(t.pending) > 0 {
		t.store(t.pending)
	}
	return t.stored
}

// entryType is zero for a Node that is left out.
func (n *Node) entryType() uint16 {
	switch n.Mode.Type() {
	case 0:
		return typeFile
	case fs.ModeDir:
		return typeDir
	case fs.ModeSymlink:
		return typeSymlink
	case fs.ModeNamedPipe:
		return typeFIFO
	}
	return 0
}

// countLinks sets the link counts, and returns how many inodes it had not seen before.
func countLinks(n *Node) (inodes uint32) {
	if n.entryType() == 0 {
		return 0
	}
	if n.links++; n.links > 1 {
		return 0
	}
	if n.Mode.IsDir() {
		n.links++
	}
	for _, child := range n.Children {
		inodes += countLinks(child)
		if child.Mode.IsDir() {
			n.links++
		}
	}
	return inodes + 1
}

type treeTables struct {
	inodes, dirs table
	lastNumber   uint32
}

// add writes a Node's inode after those of its children, since a listing says where they are.
func (t *treeTables) add(n *Node, parent uint32) {
	if n.number != 0 {
		return
	}
	t.lastNumber++
	n.number = t.lastNumber
	header := inodeHeader{Type: n.entryType(), Permissions: uint16(n.Mode.Perm()), ModTime: n.ModTime, Number: n.number}
	if n.Mode&fs.ModeSticky != 0 {
		header.Permissions |= 0o1000
	}
	var body []byte
	switch header.Type {
	case typeDir:
		header.Type = typeExtendedDir
		body = t.addFolder(n, parent)
	case typeFile:
		header.Type = typeExtendedFile
		inode := fileInode{Start: n.start, Size: n.size, Links: n.links, Fragment: noIndex, Xattr: noIndex}
		if n.inFragment() {
			inode.Fragment = n.fragment
			inode.FragmentOffset = n.fragmentOffset
		}
		body = encode(encode(nil, inode), n.blocks)
	case typeSymlink:
		body = append(encode(nil, symlinkInode{Links: n.links, Length: uint32(len(n.Target))}), n.Target...)
	case typeFIFO:
		body = encode(nil, n.links)
	}
	n.position = t.inodes.position()
	t.inodes.add(append(encode(nil, header), body...))
}

// addFolder writes a folder's children and its listing, and returns the body of its inode.
func (t *treeTables) addFolder(dir *Node, parent uint32) []byte {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(dir.Children)), func(name string) bool { return dir.Children[name].entryType() == 0 })
	for _, name := range names {
		t.add(dir.Children[name], dir.number)
	}

	start := t.dirs.position()
	inode := dirInode{Links: dir.links, Block: start.block, Offset: start.offset, Parent: parent, Xattr: noIndex}
	var indexes []byte
	indexed := start.block
	for len(names) > 0 {
		if block := t.dirs.position().block; block != indexed && inode.Indexes < math.MaxUint16 {
			indexes = encode(indexes, dirIndex{Position: inode.Size, Block: block, LengthLessOne: uint32(len(names[0]) - 1)})
			indexes = append(indexes, names[0]...)
			inode.Indexes++
			indexed = block
		}
		run, count := encodeRun(dir, names)
		t.dirs.add(run)
		inode.Size += uint32(len(run))
		names = names[count:]
	}
	// The size counts "." and "..", which are not stored.
	inode.Size += 3
	return append(encode(nil, inode), indexes...)
}

// encodeRun lists as many of the first names as one dirHeader can cover.
func encodeRun(dir *Node, names []string) (run []byte, count int) {
	first := dir.Children[names[0]]
	var entries []byte
	for _, name := range names[:min(len(names), maxRun)] {
		child := dir.Children[name]
		delta := int64(child.number) - int64(first.number)
		if child.position.block != first.position.block || delta < math.MinInt16 || delta > math.MaxInt16 {
			break
		}
		entries = encode(entries, dirEntry{Offset: child.position.offset, NumberDelta: int16(delta), Type: child.entryType(), LengthLessOne: uint16(len(name) - 1)})
		entries = append(entries, name...)
		count++
	}
	return append(encode(nil, dirHeader{CountLessOne: uint32(count - 1), Block: first.position.block, Number: first.number}), entries...), count
}
