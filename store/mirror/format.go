package mirror

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
)

// docs/formats.md describes the file. bbolt checks only its own meta pages, so
// each record has a checksum, and the header has their sum.
const (
	formatVersion = 1
	// bbolt's keys are short, so a longer one ends in its hash.
	maxPlainKey = 1024
)

var (
	headerBucket, headerKey = []byte("modrev-mirror"), []byte("header")
	keysBucket              = []byte("keys")
)

type header struct {
	Version   int    `json:"version"`
	Prefix    []byte `json:"prefix"`
	ClusterID uint64 `json:"clusterID"`
	Revision  int64  `json:"revision"`
	Sum       uint64 `json:"sum"`
}

func seal(payload []byte) []byte {
	return append(binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(payload)), payload...)
}

func unseal(record []byte) ([]byte, error) {
	if len(record) < crc32.Size || binary.BigEndian.Uint32(record) != crc32.ChecksumIEEE(record[crc32.Size:]) {
		return nil, errors.New("a checksum is wrong")
	}
	return record[crc32.Size:], nil
}

// recordSum is what a record, which may be nil, adds to the header's Sum.
func recordSum(record []byte) uint64 {
	if len(record) < crc32.Size {
		return 0
	}
	return 1<<32 | uint64(binary.BigEndian.Uint32(record))
}

func recordKey(key string) []byte {
	if len(key) <= maxPlainKey {
		return []byte(key)
	}
	hash := sha256.Sum256([]byte(key))
	return append([]byte(key[:maxPlainKey]), hash[:]...)
}

func readHeader(tx *bbolt.Tx) (h header, err error) {
	if tx.Bucket(headerBucket) == nil {
		return h, errors.New("it has no header")
	}
	payload, err := unseal(tx.Bucket(headerBucket).Get(headerKey))
	if err == nil {
		err = json.Unmarshal(payload, &h)
	}
	if err == nil && h.Version != formatVersion {
		err = fmt.Errorf("its format is version %d, and this release reads %d", h.Version, formatVersion)
	}
	return h, err
}

// readSnapshot returns the file's content, and its prefix.
func readSnapshot(tx *bbolt.Tx) (*snapshot, string, error) {
	h, err := readHeader(tx)
	if err != nil {
		return nil, "", err
	}
	if tx.Bucket(keysBucket) == nil {
		return nil, "", errors.New("it has no keys")
	}
	s, sum := newSnapshot(h.ClusterID, h.Revision), uint64(0)
	err = tx.Bucket(keysBucket).ForEach(func(key, record []byte) error {
		var kv mvccpb.KeyValue
		payload, err := unseal(record)
		if err != nil {
			return err
		}
		// A later write must find the record where it looks for it.
		if proto.Unmarshal(payload, &kv) != nil || !slices.Equal(key, recordKey(string(kv.Key))) || tx.Bucket(keysBucket).Get(key) == nil {
			return errors.New("a record is misplaced")
		}
		if s.put(&kv).before != nil {
			return errors.New("a record is repeated")
		}
		sum += recordSum(record)
		return nil
	})
	if err == nil && sum != h.Sum {
		err = errors.New("records are missing")
	}
	return s, string(h.Prefix), err
}

// writeSnapshot writes the given keys of s, or all of it if keys is nil.
func writeSnapshot(tx *bbolt.Tx, prefix string, s *snapshot, keys map[string]bool) (err error) {
	var h header
	changed := slices.Sorted(maps.Keys(keys))
	if keys != nil {
		h, err = readHeader(tx)
	} else {
		for e := range s.under("") {
			changed = append(changed, e.key)
		}
		if tx.Bucket(keysBucket) != nil {
			err = tx.DeleteBucket(keysBucket)
		}
	}
	headers, headersErr := tx.CreateBucketIfNotExists(headerBucket)
	records, recordsErr := tx.CreateBucketIfNotExists(keysBucket)
	if err := errors.Join(err, headersErr, recordsErr); err != nil {
		return err
	}
	for _, key := range changed {
		h.Sum -= recordSum(records.Get(recordKey(key)))
		if e := s.get(key); e == nil {
			err = records.Delete(recordKey(key))
		} else {
			payload, _ := proto.Marshal(e.keyValue()) // bytes and numbers always encode
			record := seal(payload)
			h.Sum += recordSum(record)
			err = records.Put(recordKey(key), record)
		}
		if err != nil {
			return err
		}
	}
	payload, _ := json.Marshal(header{formatVersion, []byte(prefix), s.clusterID, s.revision, h.Sum}) // likewise
	return headers.Put(headerKey, seal(payload))
}
