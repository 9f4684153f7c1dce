package resource_test

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"errors"
	"fmt"
	"log"
	"strings"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

type Deployment struct {
	Image    string `json:"image"`
	Replicas int    `json:"replicas"`
}

func ExampleCollection() {
	ctx := context.Background()
	etcd, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config())
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()
	deployments, err := resource.New(s, resource.Config[Deployment]{Root: "/registry", Resource: "deployments"})
	if err != nil {
		log.Fatal(err)
	}

	web, err := deployments.Create(ctx, resource.Ref{Name: "web"}, Deployment{Image: "web:1"}, resource.WriteOptions{})
	if err != nil {
		log.Fatal(err)
	}
	if _, err := deployments.MergePatch(ctx, web.Ref, []byte(`{"replicas":3}`), resource.WriteOptions{}); err != nil {
		log.Fatal(err)
	}
	for object, err := range deployments.All(ctx, resource.ListOptions{AllNamespaces: true}) {
		fmt.Println(object.Ref, object.Value, err)
	}
	_, err = deployments.Update(ctx, web, resource.WriteOptions{})
	fmt.Println(err)
	// Output:
	// default/web {web:1 3} <nil>
	// update deployments "default/web": modrev: update "/registry/deployments/default/web": conflict: the object is at revision 3
}

func ExampleCollection_Apply() {
	ctx := context.Background()
	etcd, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config())
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()
	deployments, err := resource.New(s, resource.Config[Deployment]{Root: "/registry", Resource: "deployments"})
	if err != nil {
		log.Fatal(err)
	}
	web := resource.Ref{Name: "web"}

	if _, err := deployments.Apply(ctx, web, []byte(`{"image":"web:1"}`), resource.ApplyOptions{Manager: "ci"}); err != nil {
		log.Fatal(err)
	}
	scaled, err := deployments.Apply(ctx, web, []byte(`{"replicas":5}`), resource.ApplyOptions{Manager: "scaler"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(scaled.Value)
	// Output: {web:1 5}
}

type encryption struct{ aead cipher.AEAD }

func (e encryption) ToStorage(key string, data []byte) ([]byte, error) {
	return e.aead.Seal(nil, nil, data, []byte(key)), nil
}

func (e encryption) FromStorage(key string, stored []byte) (data []byte, stale bool, err error) {
	data, err = e.aead.Open(nil, nil, stored, []byte(key))
	return data, false, err
}

func ExampleTransformer() {
	ctx := context.Background()
	etcd, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config())
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()
	block, err := aes.NewCipher([]byte("take 32 bytes from your KMS here"))
	if err != nil {
		log.Fatal(err)
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		log.Fatal(err)
	}
	secrets, err := resource.New(s, resource.Config[map[string]string]{Resource: "secrets", Transformer: encryption{aead}})
	if err != nil {
		log.Fatal(err)
	}

	db, err := secrets.Create(ctx, resource.Ref{Name: "db"}, map[string]string{"user": "app"}, resource.WriteOptions{})
	if err != nil {
		log.Fatal(err)
	}
	db, err = secrets.MergePatch(ctx, db.Ref, []byte(`{"password":"hunter2"}`), resource.WriteOptions{})
	if err != nil {
		log.Fatal(err)
	}
	stored, err := s.Get(ctx, "/secrets/default/db", store.GetOptions{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(db.Value, bytes.Contains(stored.KV.Value, []byte("hunter2")))
	// Output: map[password:hunter2 user:app] false
}

func ExampleConfig_admit() {
	ctx := context.Background()
	etcd, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config())
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()
	deployments, err := resource.New(s, resource.Config[Deployment]{
		Resource: "deployments",
		Admit: func(_, next *resource.Object[Deployment]) error {
			if next != nil && next.Value.Replicas > 10 {
				return errors.New("too many replicas")
			}
			return nil
		},
	})
	if err != nil {
		log.Fatal(err)
	}

	web, err := deployments.Create(ctx, resource.Ref{Name: "web"}, Deployment{Replicas: 1}, resource.WriteOptions{})
	if err != nil {
		log.Fatal(err)
	}
	_, err = deployments.MergePatch(ctx, web.Ref, []byte(`{"replicas":30}`), resource.WriteOptions{})
	fmt.Println(strings.HasSuffix(err.Error(), "not admitted: too many replicas"))
	// Output: true
}

func ExampleTx_List() {
	ctx := context.Background()
	etcd, err := etcdtest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer etcd.Close()
	s, err := store.Open(ctx, etcd.Config())
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()
	deployments, err := resource.New(s, resource.Config[Deployment]{Resource: "deployments"})
	if err != nil {
		log.Fatal(err)
	}

	for _, name := range []string{"web", "db"} {
		_, err := s.Transact(ctx, func(tx *store.Tx) error {
			others, err := deployments.In(tx).List(resource.ListOptions{})
			if err != nil {
				return err
			}
			fmt.Println(name, "joins", others)
			_, err = deployments.In(tx).Create(resource.Ref{Name: name}, Deployment{}, resource.WriteOptions{})
			return err
		}, store.TransactOptions{})
		if err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// web joins []
	// db joins [default/web]
}
