package mirror

import (
	"encoding/binary"
	"errors"
	"io"
	"os"

	"go.etcd.io/bbolt"
)

// bbolt trusts its pages. One that points at itself, or claims a huge length,
// makes it allocate until the process dies, and Tx.Check faults in a goroutine
// where nothing can recover. So the pages' shape is checked here first, with
// plain reads. What they hold is left to the checksums.

// The layout of bbolt's file format 2.
const (
	pageHeaderSize, elementSize, bucketHeaderSize = 16, 16, 16
	metaFreelistOffset                            = pageHeaderSize + 32

	branchPage, leafPage, freelistPage = 0x01, 0x02, 0x10
	bucketElement                      = 0x01
	longFreelist                       = 0xffff

	maxTreeDepth = 64
)

var (
	errBadPage = errors.New("a page is malformed")
	order      = binary.NativeEndian
)

type pageChecker struct {
	file     io.ReaderAt
	pageSize uint64
	claimed  []bool // for each page below the high-water mark
}

func checkFile(path string, tx *bbolt.Tx) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // nothing was written
	pageSize := int64(tx.DB().Info().PageSize)
	if pageSize < 512 {
		return errBadPage
	}
	c := pageChecker{file, uint64(pageSize), make([]bool, tx.Size()/pageSize)}
	var freelist [8]byte
	if _, err := file.ReadAt(freelist[:], int64(tx.ID()%2)*pageSize+metaFreelistOffset); err != nil {
		return err
	}
	if !c.tree(uint64(tx.Cursor().Bucket().Root()), 0) || !c.freelist(order.Uint64(freelist[:])) {
		return errBadPage
	}
	return nil
}

// claim reports whether a page exists and has no other use.
func (c *pageChecker) claim(id uint64) bool {
	if id < 2 || id >= uint64(len(c.claimed)) || c.claimed[id] {
		return false
	}
	c.claimed[id] = true
	return true
}

// read claims a page and its overflow, and returns them, or nil.
func (c *pageChecker) read(id uint64) []byte {
	var header [pageHeaderSize]byte
	if !c.claim(id) {
		return nil
	}
	if _, err := c.file.ReadAt(header[:], int64(id*c.pageSize)); err != nil || order.Uint64(header[:]) != id {
		return nil
	}
	overflow := uint64(order.Uint32(header[12:]))
	for next := range overflow {
		if !c.claim(id + 1 + next) {
			return nil
		}
	}
	page := make([]byte, (1+overflow)*c.pageSize)
	if _, err := c.file.ReadAt(page, int64(id*c.pageSize)); err != nil {
		return nil
	}
	return page
}

func kindAndCount(page []byte) (kind uint16, count uint64) {
	if len(page) < pageHeaderSize {
		return 0, 0
	}
	return order.Uint16(page[8:]), uint64(order.Uint16(page[10:]))
}

func (c *pageChecker) tree(id uint64, depth int) bool { return c.node(c.read(id), false, depth) }

func (c *pageChecker) node(page []byte, inline bool, depth int) bool {
	kind, count := kindAndCount(page)
	isBranch := kind == branchPage && count > 0 && !inline
	if !isBranch && kind != leafPage || depth > maxTreeDepth || pageHeaderSize+count*elementSize > uint64(len(page)) {
		return false
	}
	for i := range count {
		element := page[pageHeaderSize+i*elementSize:]
		field := func(n int) uint64 { return uint64(order.Uint32(element[4*n:])) }
		if isBranch { // position, key size, child
			if field(0)+field(1) > uint64(len(element)) || !c.tree(order.Uint64(element[8:]), depth+1) {
				return false
			}
			continue
		}
		value, end := field(1)+field(2), field(1)+field(2)+field(3) // flags, position, key size, value size
		if end > uint64(len(element)) || field(0)&bucketElement != 0 && !c.bucket(element[value:end], depth+1) {
			return false
		}
	}
	return true
}

func (c *pageChecker) bucket(value []byte, depth int) bool {
	if len(value) < bucketHeaderSize {
		return false
	}
	if root := order.Uint64(value); root != 0 {
		return c.tree(root, depth)
	}
	return c.node(value[bucketHeaderSize:], true, depth)
}

func (c *pageChecker) freelist(id uint64) bool {
	page := c.read(id)
	kind, count := kindAndCount(page)
	if kind != freelistPage {
		return false
	}
	ids := page[pageHeaderSize:]
	if count == longFreelist {
		count, ids = order.Uint64(ids), ids[8:]
	}
	if count > uint64(len(ids)/8) {
		return false
	}
	for i := range count {
		if !c.claim(order.Uint64(ids[8*i:])) {
			return false
		}
	}
	return true
}
