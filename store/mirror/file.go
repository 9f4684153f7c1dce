package mirror

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	fileMode    = 0o600
	lockTimeout = time.Second
	draftSuffix = ".new"
)

var errInUse = errors.New("another mirror has the file open")

// file is a Mirror's bbolt database. A new one is a draft, under another name,
// until it holds a whole revision.
type file struct {
	path, prefix string
	db           *bbolt.DB // nil if it could not be opened again after a rename
	draft        bool
	rename       func(from, to string) error
}

// openFile returns what the file holds, or no snapshot if it is new.
func openFile(path, prefix string) (*file, *snapshot, error) {
	f := &file{path: path, prefix: prefix, rename: os.Rename}
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && info.Mode().IsRegular() && info.Size() == 0 {
		return f, nil, f.openDraft()
	}
	if err != nil {
		return nil, nil, err
	}
	s, savedPrefix, err := load(path, info.Size())
	if err != nil {
		return nil, nil, err
	}
	if savedPrefix != prefix {
		return nil, nil, fmt.Errorf("%w: the file is of prefix %s", ErrMismatch, fault.Key(savedPrefix))
	}
	f.db, err = openDB(path, false)
	return f, s, err
}

func (f *file) openDraft() (err error) {
	f.draft = true
	// One that a kill left behind may be half made.
	if stale, err := openDB(f.path+draftSuffix, false); errors.Is(err, errInUse) {
		return err
	} else if err == nil {
		_ = stale.Close()
	}
	_ = os.Remove(f.path + draftSuffix) // if it stays, the next line says why
	f.db, err = openDB(f.path+draftSuffix, false)
	return err
}

// load reads the file without writing to it.
func load(path string, size int64) (s *snapshot, prefix string, err error) {
	db, err := openDB(path, true)
	if err != nil {
		return nil, "", err
	}
	defer func() { _ = db.Close() }() // nothing was written
	err = recoverAsDamage(func() error {
		return db.View(func(tx *bbolt.Tx) (err error) {
			if tx.Size() > size {
				return errors.New("it is cut short")
			}
			if err := checkFile(path, tx); err != nil {
				return err
			}
			s, prefix, err = readSnapshot(tx)
			return err
		})
	})
	if err != nil {
		return nil, "", blame(err)
	}
	return s, prefix, nil
}

func openDB(path string, readOnly bool) (db *bbolt.DB, err error) {
	var opened *os.File
	err = recoverAsDamage(func() (err error) {
		db, err = bbolt.Open(path, fileMode, &bbolt.Options{
			Timeout: lockTimeout, ReadOnly: readOnly,
			OpenFile: func(name string, flag int, mode os.FileMode) (_ *os.File, err error) {
				opened, err = os.OpenFile(name, flag, mode)
				return opened, err
			},
		})
		return err
	})
	switch {
	case err == nil:
		return db, nil
	case errors.Is(err, bolterrors.ErrTimeout):
		return nil, errInUse
	default:
		_ = opened.Close() // bbolt has not, if it panicked
		return nil, blame(err)
	}
}

// blame returns err as damage, unless the system refused to open, lock or map the
// file, which says nothing of its content.
func blame(err error) error {
	if _, refused := errors.AsType[syscall.Errno](err); refused {
		return err
	}
	return fmt.Errorf("%w: %w", ErrDamaged, err)
}

// recoverAsDamage turns into an error the panic or memory fault with which bbolt meets
// a damaged page.
func recoverAsDamage(do func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = errors.New("a page is unreadable")
		}
	}()
	return do()
}

// write stores s in one transaction, so a kill leaves it or the one before.
func (f *file) write(s *snapshot, keys map[string]bool) error {
	err := f.reopen()
	if err == nil {
		err = recoverAsDamage(func() error {
			return f.db.Update(func(tx *bbolt.Tx) error { return writeSnapshot(tx, f.prefix, s, keys) })
		})
	}
	if err == nil && f.draft {
		err = f.promote()
	}
	if err != nil {
		return fmt.Errorf("writing %s: %w", f.path, err)
	}
	return nil
}

// promote gives the draft its real name. It closes the draft for that, because Windows does not
// rename an open file.
func (f *file) promote() error {
	err := f.db.Close()
	if f.db = nil; err == nil {
		err = f.rename(f.path+draftSuffix, f.path)
	}
	f.draft = err != nil
	return errors.Join(err, f.reopen(), syncDirectory(filepath.Dir(f.path)))
}

// reopen opens the file if promote has left it closed.
func (f *file) reopen() (err error) {
	switch {
	case f.db != nil:
	case f.draft:
		f.db, err = openDB(f.path+draftSuffix, false)
	default:
		f.db, err = openDB(f.path, false)
	}
	return err
}

// syncDirectory makes a rename survive a power cut. Windows cannot sync a directory.
func syncDirectory(path string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	directory, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}

func (f *file) close() (err error) {
	if f.db != nil {
		err = f.db.Close()
	}
	if f.draft {
		_ = os.Remove(f.path + draftSuffix) // the next Open would
	}
	return err
}
