PRAGMA application_id = 1802006382;
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE attempts (
	id INTEGER NOT NULL, 
	run_id INTEGER NOT NULL, 
	round INTEGER NOT NULL, 
	slot INTEGER NOT NULL, 
	author TEXT NOT NULL, 
	template TEXT, 
	parent_id INTEGER, 
	parents TEXT NOT NULL, 
	duplicate_of INTEGER, 
	verdict TEXT, 
	speedup FLOAT, 
	compile_speedup FLOAT, 
	kernelbench BOOLEAN, 
	led BOOLEAN, 
	score FLOAT NOT NULL, 
	created FLOAT NOT NULL, 
	judged_in INTEGER, 
	followed TEXT, 
	advice TEXT, 
	evaluation TEXT, 
	profile TEXT, 
	source TEXT NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(run_id) REFERENCES runs (id), 
	FOREIGN KEY(parent_id) REFERENCES attempts (id), 
	FOREIGN KEY(duplicate_of) REFERENCES attempts (id)
);
INSERT INTO "attempts" VALUES(2,1,1,0,'model',NULL,NULL,'[]',NULL,'incorrect',NULL,NULL,NULL,NULL,0.0,1.79889060161399316783e+09,NULL,NULL,NULL,'{"verdict":"incorrect","reason":"element 7 is off by 0.5","device":"H100","target":"H100","speedup":null,"kernels":[],"checked":[],"declined":[],"notes":[],"measurements":[],"estimate":null,"kernelbench":null,"seed":0,"seconds":0.0}',NULL,'import torch
RESULT = ''incorrect''

class ModelNew: ...
');
INSERT INTO "attempts" VALUES(3,1,2,0,'model',NULL,NULL,'[]',NULL,'correct',2.0,NULL,NULL,1,2.0,1.79889060162643551823e+09,NULL,NULL,NULL,'{"verdict":"correct","reason":"","device":"H100","target":"H100","speedup":2.0,"kernels":[],"checked":[{"sizes":{"rows":8},"shapes":[[8,8]],"variants":["own","signed"]}],"declined":[],"notes":[],"measurements":[{"sizes":{"rows":8},"ms":{"median":0.5,"low":0.5,"high":0.5},"baseline_ms":{"eager":{"median":1,"low":1,"high":1}},"speedups":{"eager":{"median":2.0,"low":1.98,"high":2.02}},"peak_bytes":1048576,"roofline_share":null,"busy":false}],"estimate":null,"kernelbench":null,"seed":0,"seconds":0.0}',NULL,'import torch
RESULT = ''2''

class ModelNew: ...
');
INSERT INTO "attempts" VALUES(5,4,1,0,'model',NULL,NULL,'[]',NULL,'correct',3.0,NULL,NULL,1,3.0,1.79889060162823295587e+09,NULL,NULL,NULL,'{"verdict":"correct","reason":"","device":"H100","target":"H100","speedup":3.0,"kernels":[],"checked":[{"sizes":{"rows":8},"shapes":[[8,8]],"variants":["own","signed"]}],"declined":[],"notes":[],"measurements":[{"sizes":{"rows":8},"ms":{"median":0.3333333333333333,"low":0.3333333333333333,"high":0.3333333333333333},"baseline_ms":{"eager":{"median":1,"low":1,"high":1}},"speedups":{"eager":{"median":3.0,"low":2.9699999999999998,"high":3.0300000000000002}},"peak_bytes":1048576,"roofline_share":null,"busy":false}],"estimate":null,"kernelbench":null,"seed":0,"seconds":0.0}',NULL,'import torch
RESULT = ''3''

class ModelNew: ...
');
INSERT INTO "attempts" VALUES(7,6,1,0,'model',NULL,NULL,'[]',NULL,'correct',NULL,NULL,NULL,1,7.0,1.79889060162949967385e+09,NULL,NULL,NULL,'{"verdict":"correct","reason":"","device":"cpu","target":"H100","speedup":null,"kernels":[],"checked":[{"sizes":{"rows":8},"shapes":[[8,8]],"variants":["own","signed"]}],"declined":[],"notes":[],"measurements":[],"estimate":{"ms":1,"eager_ms":7,"floor_ms":1,"bytes_moved":1,"launches":1},"kernelbench":null,"seed":0,"seconds":0.0}',NULL,'import torch
RESULT = ''1''

class ModelNew: ...
');
INSERT INTO "attempts" VALUES(9,8,1,0,'model',NULL,NULL,'[]',NULL,'timeout',NULL,NULL,NULL,NULL,0.0,1.79889060164091253279e+09,NULL,NULL,NULL,'{"verdict":"timeout","reason":"element 7 is off by 0.5","device":"H100","target":"H100","speedup":null,"kernels":[],"checked":[],"declined":[],"notes":[],"measurements":[],"estimate":null,"kernelbench":null,"seed":0,"seconds":0.0}',NULL,'import torch
RESULT = ''timeout''

class ModelNew: ...
');
CREATE TABLE batches (
	id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	language TEXT NOT NULL, 
	model TEXT NOT NULL, 
	samples INTEGER NOT NULL, 
	status TEXT NOT NULL, 
	seconds FLOAT NOT NULL, 
	started FLOAT NOT NULL, 
	updated FLOAT NOT NULL, 
	host TEXT NOT NULL, 
	pid INTEGER NOT NULL, 
	reason TEXT NOT NULL, 
	settings TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE entries (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	batch_id INTEGER NOT NULL, 
	position INTEGER NOT NULL, 
	task TEXT NOT NULL, 
	level INTEGER, 
	category TEXT, 
	state TEXT NOT NULL, 
	seconds FLOAT NOT NULL, 
	path TEXT NOT NULL, 
	sizes TEXT NOT NULL, 
	files TEXT NOT NULL, 
	reason TEXT NOT NULL, 
	FOREIGN KEY(batch_id) REFERENCES batches (id)
);
CREATE TABLE exchanges (
	id INTEGER NOT NULL, 
	run_id INTEGER NOT NULL, 
	attempt_id INTEGER, 
	round INTEGER NOT NULL, 
	role TEXT NOT NULL, 
	model TEXT NOT NULL, 
	ending TEXT, 
	input_tokens INTEGER NOT NULL, 
	cached_tokens INTEGER NOT NULL, 
	output_tokens INTEGER NOT NULL, 
	cost_usd FLOAT, 
	estimated BOOLEAN NOT NULL, 
	seconds FLOAT NOT NULL, 
	replayed BOOLEAN NOT NULL, 
	system_hash TEXT NOT NULL, 
	prompt TEXT NOT NULL, 
	reply TEXT NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(run_id) REFERENCES runs (id), 
	FOREIGN KEY(attempt_id) REFERENCES attempts (id), 
	FOREIGN KEY(system_hash) REFERENCES system_prompts (hash)
);
INSERT INTO "exchanges" VALUES(1,1,2,1,'coder','a','complete',10,0,5,0.25,0,0.0,0,'6c621d1a05138a7888d37d9269a9da8e','task','kernel');
INSERT INTO "exchanges" VALUES(2,1,3,1,'coder','a','complete',10,0,5,0.25,0,0.0,0,'6c621d1a05138a7888d37d9269a9da8e','task','kernel');
INSERT INTO "exchanges" VALUES(3,4,5,1,'coder','a','complete',10,0,5,0.25,0,0.0,0,'6c621d1a05138a7888d37d9269a9da8e','task','kernel');
INSERT INTO "exchanges" VALUES(4,6,7,1,'coder','a','complete',10,0,5,0.25,0,0.0,0,'6c621d1a05138a7888d37d9269a9da8e','task','kernel');
INSERT INTO "exchanges" VALUES(5,8,9,1,'coder','a','complete',10,0,5,0.25,0,0.0,0,'6c621d1a05138a7888d37d9269a9da8e','task','kernel');
CREATE TABLE runs (
	id INTEGER NOT NULL, 
	task TEXT NOT NULL, 
	task_version TEXT NOT NULL, 
	batch_id INTEGER, 
	entry_id INTEGER, 
	"key" TEXT NOT NULL, 
	language TEXT NOT NULL, 
	precision TEXT NOT NULL, 
	device TEXT NOT NULL, 
	target TEXT NOT NULL, 
	model TEXT NOT NULL, 
	strategy TEXT NOT NULL, 
	sample INTEGER NOT NULL, 
	seed INTEGER NOT NULL, 
	status TEXT NOT NULL, 
	attempts INTEGER NOT NULL, 
	best_id INTEGER, 
	input_tokens INTEGER NOT NULL, 
	cached_tokens INTEGER NOT NULL, 
	output_tokens INTEGER NOT NULL, 
	cost_usd FLOAT, 
	estimated BOOLEAN NOT NULL, 
	started FLOAT NOT NULL, 
	updated FLOAT NOT NULL, 
	host TEXT NOT NULL, 
	pid INTEGER NOT NULL, 
	reason TEXT NOT NULL, 
	file TEXT, 
	prompts_hash TEXT, 
	served TEXT NOT NULL, 
	settings TEXT NOT NULL, 
	machine TEXT NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(task_version) REFERENCES tasks (version), 
	FOREIGN KEY(batch_id) REFERENCES batches (id), 
	FOREIGN KEY(entry_id) REFERENCES entries (id)
);
INSERT INTO "runs" VALUES(1,'softmax','version-of-softmax',NULL,NULL,'softmax','triton','default','H100','H100','openai:a','tree',0,0,'finished',2,3,20,0,10,0.5,0,1.79889060161092972757e+09,1.79889060162731313709e+09,'host',1,'',NULL,'0000000000000000','["a"]','{}','{"device":"H100","target":{"name":"H100","capability":[9,0],"multiprocessors":132,"memory_bytes":85899345920,"l2_bytes":52428800,"shared_bytes":232448,"bandwidth":3350000000000.0,"fp32_flops":67000000000000.0,"tf32_flops":495000000000000.0,"half_flops":989000000000000.0},"versions":{"torch":"2"},"confinement":["files"]}');
INSERT INTO "runs" VALUES(4,'softmax','version-of-softmax',NULL,NULL,'softmax','triton','default','H100','H100','openai:a','tree',0,0,'finished',1,5,10,0,5,0.25,0,1.79889060162786841396e+09,1.79889060162876391409e+09,'host',1,'',NULL,'0000000000000000','["a"]','{}','{"device":"H100","target":{"name":"H100","capability":[9,0],"multiprocessors":132,"memory_bytes":85899345920,"l2_bytes":52428800,"shared_bytes":232448,"bandwidth":3350000000000.0,"fp32_flops":67000000000000.0,"tf32_flops":495000000000000.0,"half_flops":989000000000000.0},"versions":{"torch":"2"},"confinement":["files"]}');
INSERT INTO "runs" VALUES(6,'softmax','version-of-softmax',NULL,NULL,'softmax','triton','default','cpu','H100','openai:a','tree',0,0,'finished',1,7,10,0,5,0.25,0,1.79889060162918329238e+09,1.79889060162999725334e+09,'host',1,'',NULL,'0000000000000000','["a"]','{}','{"device":"cpu","target":{"name":"H100","capability":[9,0],"multiprocessors":132,"memory_bytes":85899345920,"l2_bytes":52428800,"shared_bytes":232448,"bandwidth":3350000000000.0,"fp32_flops":67000000000000.0,"tf32_flops":495000000000000.0,"half_flops":989000000000000.0},"versions":{"torch":"2"},"confinement":["files"]}');
INSERT INTO "runs" VALUES(8,'unsolved','version-of-unsolved',NULL,NULL,'unsolved','triton','default','H100','H100','openai:a','tree',0,0,'finished',1,NULL,10,0,5,0.25,0,1.79889060164048266406e+09,1798890601.64141,'host',1,'',NULL,'0000000000000000','["a"]','{}','{"device":"H100","target":{"name":"H100","capability":[9,0],"multiprocessors":132,"memory_bytes":85899345920,"l2_bytes":52428800,"shared_bytes":232448,"bandwidth":3350000000000.0,"fp32_flops":67000000000000.0,"tf32_flops":495000000000000.0,"half_flops":989000000000000.0},"versions":{"torch":"2"},"confinement":["files"]}');
CREATE TABLE system_prompts (
	hash TEXT NOT NULL, 
	text TEXT NOT NULL, 
	PRIMARY KEY (hash)
);
INSERT INTO "system_prompts" VALUES('6c621d1a05138a7888d37d9269a9da8e','rules');
CREATE TABLE tasks (
	version TEXT NOT NULL, 
	name TEXT NOT NULL, 
	path TEXT NOT NULL, 
	sizes TEXT NOT NULL, 
	operations TEXT NOT NULL, 
	roofline TEXT, 
	source TEXT NOT NULL, 
	imported TEXT NOT NULL, 
	PRIMARY KEY (version)
);
INSERT INTO "tasks" VALUES('version-of-softmax','softmax','softmax.py','{"rows":8}','{"softmax":1}',NULL,'class Model: ...  # softmax','{}');
INSERT INTO "tasks" VALUES('version-of-unsolved','unsolved','unsolved.py','{"rows":8}','{"softmax":1}',NULL,'class Model: ...  # unsolved','{}');
CREATE INDEX runs_by_task ON runs (task);
CREATE INDEX runs_by_version ON runs (task_version);
CREATE INDEX runs_by_key ON runs ("key");
CREATE INDEX runs_by_batch ON runs (batch_id);
CREATE INDEX runs_by_entry ON runs (entry_id);
CREATE INDEX entries_by_batch ON entries (batch_id);
CREATE INDEX attempts_by_run ON attempts (run_id, round);
CREATE INDEX attempts_by_lead ON attempts (run_id, led, round, speedup);
CREATE INDEX attempts_by_kernelbench ON attempts (run_id, kernelbench);
CREATE INDEX attempts_by_author ON attempts (author);
CREATE INDEX exchanges_by_run ON exchanges (run_id);
DELETE FROM "sqlite_sequence";
COMMIT;
