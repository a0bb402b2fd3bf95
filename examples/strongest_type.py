"""KHGT with one layer replaced: its fusion favors whichever edge type has the longest message.

python -m khgt_tf.train --events=log.csv --target=buy --block=examples.strongest_type.MyBlock
"""

import khgt_tf.model  # Before TensorFlow, which it sets up.  # isort: skip

import tensorflow as tf


class StrongestType(khgt_tf.model.GatedFusion):
    def gates(self, graph):
        messages = graph.node_sets[self.node_set]["mixed_messages"]  # [nodes, types, dim]
        return tf.nn.softmax(tf.reduce_sum(tf.square(messages), -1))


class MyBlock(khgt_tf.model.Block):
    fusion_layer = StrongestType
