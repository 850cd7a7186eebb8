// Package squashfs writes a SquashFS 4.0 file in one pass: the content of files in any order,
// and then the tree that names them. So an image's layers need never be unpacked. mksquashfs
// takes an archive only from 4.5 on, which RHEL 8 and 9 lack.
//
// Everything belongs to root, and there are no devices or extended attributes. The compression
// is gzip, the only one that every kernel and squashfuse reads.
package squashfs

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
)

const (
	magic        = 0x73717368
	gzipID       = 1
	noXattrsFlag = 0x200

	blockLog     = 17
	blockSize    = 1 << blockLog
	metadataSize = 8 << 10
	// padding is what the file's size is a multiple of, for loop devices.
	padding = 4 << 10

	// These bits, in the stored size of a block, say that it is not compressed.
	plainData     = 1 << 24
	plainMetadata = 1 << 15

	noIndex = 1<<32 - 1
	noTable = 1<<64 - 1
)

// The types of inodes. A folder's listing has only the first four.
const (
	typeDir          = 1
	typeFile         = 2
	typeSymlink      = 3
	typeFIFO         = 6
	typeExtendedDir  = 8
	typeExtendedFile = 9
)

// The structs below are as on the disk, in little-endian order.

type superblock struct {
	Magic, Inodes, ModTime, BlockSize, Fragments    uint32
	Compression, BlockLog, Flags, IDs, Major, Minor uint16

	Root, BytesUsed                                                       uint64
	IDTable, XattrTable, InodeTable, DirTable, FragmentTable, ExportTable uint64
}

type inodeHeader struct {
	Type, Permissions, UID, GID uint16
	ModTime, Number             uint32
}

// fileInode is followed by the stored size of each block.
type fileInode struct {
	Start, Size, Sparse                    uint64
	Links, Fragment, FragmentOffset, Xattr uint32
}

// symlinkInode is followed by the target.
type symlinkInode struct{ Links, Length uint32 }

// dirInode is followed by its indexes.
type dirInode struct {
	Links, Size, Block, Parent uint32
	Indexes, Offset            uint16
	Xattr                      uint32
}

// dirIndex lets a look-up skip to a dirHeader. It is followed by the first name under that header.
type dirIndex struct{ Position, Block, LengthLessOne uint32 }

// dirHeader begins a run of entries whose inodes are in one block.
type dirHeader struct{ CountLessOne, Block, Number uint32 }

// dirEntry is followed by the name.
type dirEntry struct {
	Offset              uint16
	NumberDelta         int16
	Type, LengthLessOne uint16
}

// fragment is a block that holds several small files.
type fragment struct {
	Start   uint64
	Size, _ uint32
}

type onDisk interface {
	superblock | inodeHeader | fileInode | symlinkInode | dirInode | dirIndex | dirHeader | dirEntry |
		[]fragment | uint32 | []uint32 | []uint64
}

func encode[T onDisk](to []byte, value T) []byte {
	to, _ = binary.Append(to, binary.LittleEndian, value) // It fails only for a type of no fixed size.
	return to
}

func padded(size uint64) uint64 { return (size + padding - 1) / padding * padding }

// ErrDamaged is the error of Check for a file that is not as a Writer left it.
var ErrDamaged = errors.New("the file is cut short or overwritten")

// Check looks at a file's first bytes and at its size.
func Check(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	var super superblock
	err = binary.Read(file, binary.LittleEndian, &super)
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	if super.Magic != magic || padded(super.BytesUsed) != uint64(info.Size()) {
		return ErrDamaged
	}
	return nil
}
